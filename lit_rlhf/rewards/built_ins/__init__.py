"""The rewards that a config can name by key."""
