"""Volumes, intensities and diameters of segmented structures."""
