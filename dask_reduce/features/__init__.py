"""Fewer columns: ranking, selection, analysis and PCA."""
