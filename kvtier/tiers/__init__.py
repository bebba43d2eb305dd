"""The host and disk tiers, which know blocks as opaque bytes. Private."""
