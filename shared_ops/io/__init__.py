"""Read, validate and write images, tables and output directories."""
