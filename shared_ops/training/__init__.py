"""Derive a training plan from a dataset, and run a bundle's `train.json`."""
