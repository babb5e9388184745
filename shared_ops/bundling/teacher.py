"""The bundle that a student learns from."""

from collections.abc import Sequence
from pathlib import Path

import torch

from shared_ops.bundling.bundle import Bundle
from shared_ops.bundling.shipped import ABDOMEN


def open_teacher(
    root: str | Path | None, labels: Sequence[str], device: str | torch.device
) -> Bundle:
    """Open `root` (default: the shipped cascade), whose labels must begin with `labels`."""
    teacher = Bundle(str(root or ABDOMEN), device=device)
    teacher.require_labels(labels, "student")
    return teacher
