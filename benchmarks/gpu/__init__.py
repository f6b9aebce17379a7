"""Parts of the checks for real sizes and real devices."""
