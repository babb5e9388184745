"""The statuses of hippocampi. The ground truth replaces the network's prediction."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from nibabel.affines import apply_affine
from scipy import ndimage

from shared_ops.images.geometry import Grid
from shared_ops.images.resample import resample_volume
from shared_ops.io.volume import Volume, make_nifti_header
from shared_ops.phantom.crops import generate_crop
from shared_ops.registration.brain_affine import BrainFit
from shared_ops.registration.head import locate_hippocampi
from shared_ops.transforms import CropsToScand, ToCropsd
from shared_ops.transforms import crops as crop_transforms
from shared_ops.utils.image_errors import ImageError

# A box of uniform tissue around both hippocampi, in MNI coordinates.
GRID = Grid(
    (64, 44, 40), np.array([[1.5, 0, 0, -47], [0, 1.5, 0, -56], [0, 0, 1.5, -44], [0, 0, 0, 1]])
)
FIT = BrainFit(np.eye(4), similarity=0.6, coverage=0.5)
POINTS = apply_affine(GRID.affine, np.moveaxis(np.indices(GRID.shape), 0, -1))
CENTRELINES = locate_hippocampi(FIT, GRID).centrelines
LEFT_MM, RIGHT_MM = (
    np.linalg.norm(POINTS[..., None, :] - points, axis=-1).min(-1) for points in CENTRELINES
)
LEFT_CENTRE_MM = np.linalg.norm(POINTS - CENTRELINES[0][2], axis=-1)
IMAGE = np.random.default_rng(0).normal(100, 3, GRID.shape).astype(np.float32)
IMAGE[0, 0, 0] = 0
MASK = np.minimum(LEFT_MM, RIGHT_MM) < 5.5
RIGHT_MASK = RIGHT_MM < 5.5


@pytest.fixture
def assess(monkeypatch):
    def assess_image(image, mask, grid=GRID, fit=FIT, probabilities=(0.99, 0.99)):
        monkeypatch.setattr(crop_transforms, "find_brain", lambda scan, voxels: fit)
        scan = Volume(image.astype(np.float32), grid, Path("t1.nii"), make_nifti_header(grid))
        item = ToCropsd([1, 1, 1], [36, 50, 40], "cpu", require_both_sides=False)({"scan": scan})
        channels = []
        for crop_grid, probability in zip(item["grids"], probabilities, strict=False):
            inside = resample_volume(torch.from_numpy(mask).float(), grid, crop_grid) > 0.5
            channels += [1 - probability * inside, probability * inside]
        return CropsToScand(["whole"], 0.8, 0.85)(item | {"pred": torch.stack(channels)})

    return assess_image


def get_reason_kinds(item):
    """Return the prefixes of the review reasons, for each label id in turn."""
    return [[text.split(":")[0] for text in texts] for texts in item["review_reasons"].values()]


def get_label_ids(item):
    return item["pred"].unique().tolist()[1:]


def test_a_clean_head_needs_no_review(assess):
    item = assess(IMAGE, MASK)
    assert get_label_ids(item) == [1, 2]
    assert get_reason_kinds(item) == [[], []]
    assert item["cut_off"] | item["outside_scan"] == set()


@pytest.mark.parametrize(
    ("signal", "mask"),
    [
        (LEFT_CENTRE_MM > 6, MASK & (LEFT_CENTRE_MM > 6)),
        (1 - 0.8 * np.exp(-(LEFT_CENTRE_MM**2) / 128), MASK),
        (1 - 0.8 * np.exp(-(LEFT_CENTRE_MM**2) / 128), RIGHT_MASK),
        (LEFT_MM > 10, RIGHT_MASK),
    ],
)
def test_a_signal_void_is_reported_for_its_side(assess, signal, mask):
    left, right = get_reason_kinds(assess(IMAGE * signal, mask))
    assert "artefact" in left
    assert "artefact" not in right


@pytest.mark.parametrize("mask", [RIGHT_MASK, MASK], ids=["nothing found", "cavity outlined"])
def test_a_resected_side_has_no_mask_and_the_other_is_measured(assess, mask):
    item = assess(np.where(LEFT_MM < 9, 0.3 * IMAGE, IMAGE), mask)
    assert get_label_ids(item) == [2]
    assert get_reason_kinds(item) == [[], []]
    assert item["outside_scan"] == set()


def test_a_side_that_is_missed_in_normal_tissue_needs_review(assess):
    assert get_reason_kinds(assess(IMAGE, RIGHT_MASK)) == [["low confidence"], []]


def test_an_unconfident_mask_is_kept_for_review(assess):
    item = assess(IMAGE, MASK, probabilities=(0.99, 0.7))
    assert get_label_ids(item) == [1, 2]
    assert get_reason_kinds(item) == [[], ["low confidence"]]


@pytest.mark.parametrize("is_padded", [False, True])
def test_a_side_beyond_the_field_of_view_is_outside_the_scan(assess, is_padded):
    if is_padded:
        item = assess(IMAGE * (POINTS[..., 0] > -5), RIGHT_MASK)
    else:
        grid = Grid((64, 44, 70), GRID.crop(np.s_[29:93, 0:44, 0:70]).affine)
        image, mask = (np.pad(a[29:], [(0, 29), (0, 0), (0, 30)]) for a in (IMAGE, RIGHT_MASK))
        item = assess(image, mask, grid)
    assert get_label_ids(item) == [2]
    assert item["outside_scan"] == {1}
    assert get_reason_kinds(item) == [[], []]


def test_a_mask_that_ends_at_blank_slices_is_cut_off(assess):
    is_scanned = POINTS[..., 0] > -33
    assert assess(IMAGE * is_scanned, MASK & is_scanned)["cut_off"] == {1}


@pytest.mark.parametrize(
    ("mask", "similarity"), [(np.zeros_like(MASK), 0.6), (RIGHT_MASK, 0.35)], ids=["none", "FLAIR"]
)
def test_a_scan_without_evidence_of_a_t1_head_is_rejected(assess, mask, similarity):
    with pytest.raises(ImageError, match=r"t1\.nii: found no left hippocampus"):
        assess(IMAGE, mask, fit=replace(FIT, similarity=similarity))


def test_a_model_of_other_anatomy_accepts_only_crops_and_any_volume():
    to_crops = ToCropsd([1, 1, 1], None, "cpu")
    scan = Volume(IMAGE, GRID, Path("t1.nii"), make_nifti_header(GRID))
    with pytest.raises(ImageError, match=r"t1\.nii: is larger than the crops"):
        to_crops({"scan": scan})
    item = to_crops({"scan": scan.crop(np.s_[0:30, 0:30, 0:30])})
    pred = torch.zeros(2, *item["grids"][0].shape)
    pred[1, 10:35, 10:35, 10:35] = 1
    assert get_reason_kinds(CropsToScand(["lesion"])(item | {"pred": pred})) == [[]]


def test_a_crop_whose_front_and_back_are_swapped_needs_review(assess):
    image, labels = (array[:, ::-1] for array in generate_crop(1))
    item = assess(image, labels > 0, Grid(image.shape, np.eye(4)))
    assert get_reason_kinds(item) == [["conflicting header"]]


def test_thick_slices_in_the_header_are_reported(assess):
    grid = Grid((64, 44, 20), GRID.affine @ np.diag([1, 1, 2, 1]))
    left, right = assess(IMAGE[..., ::2], MASK[..., ::2], grid)["review_reasons"].values()
    assert left == right
    assert left[0].startswith("thick slices: the slices are 3 mm thick")


def test_thick_slices_are_reported_after_resampling(assess):
    image = IMAGE[:, ::4].repeat(4, 1)
    assert get_reason_kinds(assess(image, MASK)) == [["thick slices"], ["thick slices"]]


@pytest.mark.parametrize("scale", [0.72, 1.2])
def test_a_head_of_implausible_size_needs_review(assess, scale):
    zoom = np.diag([scale, scale, scale, 1])
    image, mask = (np.pad(array, [(5, 5), (0, 0), (0, 0)]) for array in (IMAGE, MASK))
    grid = Grid(image.shape, zoom @ GRID.crop(np.s_[-5:69, 0:44, 0:40]).affine)
    item = assess(image, mask, grid, replace(FIT, affine=zoom))
    assert [kinds[0] for kinds in get_reason_kinds(item)] == ["implausible size"] * 2
    assert "intracranial_ml" not in item["intracranial"]


@pytest.mark.parametrize(
    ("voxel_mm", "void_mm", "expected"),
    [(1, 0, []), (1.4, 0, ["implausible size of the structure"]), (1, 6, ["artefact"])],
)
def test_a_crop_is_checked_without_the_template(assess, voxel_mm, void_mm, expected):
    image, labels = generate_crop(1)
    centre = ndimage.center_of_mass(labels)
    distances = np.linalg.norm(np.moveaxis(np.indices(image.shape), 0, -1) - centre, axis=-1)
    grid = Grid(image.shape, np.diag([voxel_mm] * 3 + [1]))
    item = assess(image * (distances >= void_mm), labels > 0, grid)
    assert get_reason_kinds(item) == [expected]
