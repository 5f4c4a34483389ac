"""Sources as Arrow batches, and the safe output folder."""
