"""Fewer columns: ranking and PCA."""
