"""Rough sets: consistency, reducts and minimal rules."""
