"""Task distribution, lookup tables and batched state transitions."""
