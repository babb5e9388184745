"""Synthetic T1 crops, in which the hippocampus is a curved tube and the brightest structure."""

import numpy as np
from scipy import ndimage


def make_tube_labels(x: np.ndarray, y: np.ndarray, z: np.ndarray, radius: float) -> np.ndarray:
    """Return labels at these offsets in mm from a left tube's centre: 1 anterior, 2 posterior."""
    inside = (np.hypot(x + 3 - y**2 / 40, z + y / 3) < radius) & (np.abs(y) < 15)
    return (inside * np.where(y > 0, 1, 2)).astype(np.uint8)


def generate_crop(seed: int, blur: float = 0.5) -> tuple[np.ndarray, np.ndarray]:
    """Return an image and its labels, in RAS at 1 mm. `blur` is a Gaussian sigma in voxels."""
    rng = np.random.default_rng(seed)
    shape = rng.integers((30, 42, 28), (34, 46, 32))
    offsets = np.indices(shape.tolist()) - (shape / 2 + rng.uniform(-1, 1, 3))[:, None, None, None]
    label = make_tube_labels(offsets[0], offsets[1], offsets[2], rng.uniform(4.5, 5.5))
    tissue = 0.35 + 2 * ndimage.gaussian_filter(rng.normal(size=shape), 3)
    image = np.choose(label, [tissue.clip(0.1, 0.6), 1.0, 0.8]) + rng.normal(0, 0.03, shape)
    return (900 * ndimage.gaussian_filter(image, blur)).clip(0).astype(np.float32), label
