"""report.html: one self-contained page about one run, or several side by side. It needs no torch."""
