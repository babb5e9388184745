import numpy as np
import pytest
import torch
from scipy import ndimage

from shared_ops.images.geometry import Grid
from shared_ops.registration.brain_affine import BrainFit
from shared_ops.registration.intracranial import estimate_intracranial_volume
from tests.toy_mri import generate_head


def test_atrophy_does_not_lower_the_intracranial_volume():
    head, _, affine = generate_head(2, skull=True)
    brain = generate_head(2)[0]
    centre = np.array(ndimage.center_of_mass(brain > 100))
    volumes_ml = []
    for fraction in (1, 0.85):
        scale = fraction ** (-1 / 3)
        shrunken = ndimage.affine_transform(brain, [scale] * 3, centre - scale * centre, order=1)
        voxels = torch.from_numpy(head - brain + shrunken)
        fit = BrainFit(np.eye(4), similarity=1, coverage=1)
        result = estimate_intracranial_volume(fit, voxels, Grid(head.shape, affine))
        volumes_ml.append(result["intracranial_ml"])
    assert volumes_ml[1] == pytest.approx(volumes_ml[0], rel=0.03)
