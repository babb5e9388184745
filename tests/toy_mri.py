"""A generated T1 head."""

import numpy as np
import torch
from nibabel.affines import apply_affine
from scipy import ndimage

from shared_ops.images.geometry import rescale_grid
from shared_ops.images.resample import resample_volume
from shared_ops.phantom.crops import make_tube_labels
from shared_ops.registration.brain_template import (
    LEFT_HIPPOCAMPUS,
    TEMPLATE_GRID,
    load_brain_template,
)


def generate_head(mm=1.5, skull=False):
    """Return image, labels 1-4 and affine, in MNI coordinates. The left tube is the thicker one."""
    grid = rescale_grid(
        TEMPLATE_GRID.crop(tuple(slice(-4, size + 4) for size in TEMPLATE_GRID.shape)), [mm] * 3
    )
    image = 0.55 * resample_volume(load_brain_template(), TEMPLATE_GRID, grid).numpy()
    if skull:
        depth = ndimage.distance_transform_edt(ndimage.binary_fill_holes(image > 0.1) == 0) * mm
        image += 0.9 * ((depth > 6) & (depth < 12))
    points = apply_affine(grid.affine, np.moveaxis(np.indices(grid.shape), 0, -1))
    label = np.zeros(grid.shape, np.uint8)
    for x_sign, radius, label_offset in ((1, 5.5, 0), (-1, 4.5, 2)):
        side_labels = make_tube_labels(
            *np.moveaxis(points * (x_sign, 1, 1) - LEFT_HIPPOCAMPUS, -1, 0), radius
        )
        image = np.choose(side_labels, [image, 1.0, 0.8])
        label += (side_labels + label_offset) * (side_labels > 0)
    image += (
        np.abs(torch.randn(grid.shape, generator=torch.Generator().manual_seed(0)).numpy()) / 90
    )
    return (900 * image).astype(np.float32), label, grid.affine
