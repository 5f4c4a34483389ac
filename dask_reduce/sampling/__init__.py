"""Row samplers."""
