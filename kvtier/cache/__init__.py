"""The bookkeeping of one tier: what it holds, who uses it, and what goes next. No bytes and no clock."""
