"""Fewer rows: noise."""
