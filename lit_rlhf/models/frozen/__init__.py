"""Models that only read text, for the rewards."""
