"""Speed and quality, measured beside peers. Each script runs from a checkout: python benchmarks/speed.py."""
