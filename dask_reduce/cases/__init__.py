"""Fewer rows: sampling."""
