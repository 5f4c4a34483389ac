"""Fewer values: binning."""
