"""Who is calling, and the rules and limits that apply to them."""
