"""Rules: C4.5 and rough sets."""
