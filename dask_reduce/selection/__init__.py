"""Feature selection: ranking columns, and choosing subsets of them."""
