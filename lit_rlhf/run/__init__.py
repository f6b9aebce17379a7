"""A run on disk: its folder, its checkpoint files, its logs and its report."""
