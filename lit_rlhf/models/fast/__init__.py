"""The fast paths, each of which has a plain fallback."""
