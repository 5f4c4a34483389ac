"""Feature extraction: new columns made from the given ones."""
