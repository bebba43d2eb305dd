"""Grammars run outside the engine, in a process for each tenant, since llguidance can be stopped only by a kill."""
