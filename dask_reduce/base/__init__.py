"""The estimator contract and saved plans."""
