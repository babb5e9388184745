"""Device selection, precision and inference-time optimisation."""

from shared_ops.runtime.device import choose_device, move_to_device

__all__ = ["choose_device", "move_to_device"]
