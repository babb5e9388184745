"""The papers' experiments, and their statistics."""
