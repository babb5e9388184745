"""Adapters for MONAI Label and Auto3DSeg. They only call workflows."""
