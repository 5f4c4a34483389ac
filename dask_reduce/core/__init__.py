"""What every layer shares: column kinds, batches, and Arrow values as NumPy or pandas."""
