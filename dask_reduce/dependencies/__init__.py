"""Functional dependencies and keys."""
