"""The shipped bundles, installed as `shiftseg_bundles`."""
