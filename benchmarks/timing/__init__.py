"""Timing a fixed amount of work: the parts of speed.py, growth.py and families.py."""
