"""`agl bench`: timing benchmarks."""
