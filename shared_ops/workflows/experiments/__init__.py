"""The runner of the two papers' experiments."""
