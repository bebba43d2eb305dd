"""`kvtier bench neighbours`: what one tenant's worst requests do to another tenant."""
