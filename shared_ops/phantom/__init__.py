"""A synthetic abdominal CT, rendered from a population-average shape model."""

from shared_ops.phantom.paint import DESCRIPTION, paint_phantom

__all__ = ["DESCRIPTION", "paint_phantom"]
