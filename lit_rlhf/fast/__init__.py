"""Every kernel and patch that exists for speed. `switch.py` decides which of them a model takes."""
