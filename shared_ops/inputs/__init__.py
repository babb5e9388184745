"""Scan discovery and DICOM series selection."""

from shared_ops.inputs.scans import find_scans
from shared_ops.inputs.series_selection import SeriesSelector

__all__ = ["SeriesSelector", "find_scans"]
