"""What every engine shares: its client of the store. No torch, socket or clock."""
