"""Small mergeable summaries of a table."""
