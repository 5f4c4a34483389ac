"""Discretization: replacing the values of a column by a few bins."""
