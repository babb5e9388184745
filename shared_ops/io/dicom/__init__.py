"""Read DICOM series, and write DICOM objects."""
