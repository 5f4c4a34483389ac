"""Training models on reduced rows, and scoring them on held-out rows."""
