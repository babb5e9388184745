"""Overlap, surface distance, bias and quality metrics."""
