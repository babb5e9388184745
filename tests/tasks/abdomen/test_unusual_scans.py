"""Masks are independent of a scan's storage, and invalid scans are rejected."""

from itertools import permutations, product

import nibabel as nib
import numpy as np
import pytest
import torch
from scipy import ndimage

from shared_ops.images.geometry import Grid
from shared_ops.images.resample import resample_volume
from shared_ops.io.reader import read_labels, read_volume
from shared_ops.metrics.overlap import compute_dice
from shared_ops.phantom.crops import generate_crop
from shared_ops.workflows.segment import segment
from tests.helpers import (
    REAL_DATA,
    get_mask_path,
    load_array,
    load_csv,
    load_json,
    needs_real_data,
    save_nifti,
)

LARGE_ORGANS = [0, 1, 2, 5]


def segment_arrays(directory, arrays, affine, **options):
    """Return the masks and the error messages, both by name."""
    for name, array in arrays.items():
        save_nifti(directory / "in" / f"{name}.nii", array, affine)
    result = segment(directory / "in", directory / "out", **options)
    masks = {
        path.stem: load_array(get_mask_path(directory / "out", path.stem))
        for path in result.results
    }
    return masks, {path.stem: cause for path, cause in result.failures.items()}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_all_48_orientations_give_the_same_labels_on_the_input_grid(small, small_mask, tmp_path):
    import itk

    scan = nib.load(small.path)
    for index, order in enumerate(permutations(range(3))):
        for signs in product((1, -1), repeat=3):
            reoriented = scan.as_reoriented(np.transpose([order, signs]))
            # Some have only a qform, the others only an sform.
            reoriented.set_qform(reoriented.affine, index % 2)
            reoriented.set_sform(reoriented.affine, 1 - index % 2)
            nib.save(reoriented, tmp_path / f"{order}{signs}.nii")
    result = segment(tmp_path, tmp_path / "out")
    assert len(result.results) == 48
    for path in result.results:
        mask = nib.load(get_mask_path(tmp_path / "out", path.stem))
        assert np.array_equal(mask.affine, nib.load(path).affine)
        labels = np.asarray(nib.as_closest_canonical(mask).dataobj)
        assert np.count_nonzero(labels != small_mask.array) < 20
        actual, expected = (itk.dict_from_image(itk.imread(p)) for p in (mask.get_filename(), path))
        for key in ("size", "origin", "spacing", "direction"):
            assert np.allclose(actual[key], expected[key])


def test_a_sheared_scan_gives_the_same_organs(phantom, segmented, tmp_path):
    scan = read_volume(phantom[0])
    shear = np.eye(4)
    shear[1, 2:] = 0.1, -4
    grid = Grid(scan.grid.shape, scan.grid.affine @ shear)
    voxels = resample_volume(torch.from_numpy(scan.array + 1000), scan.grid, grid) - 1000
    segment(save_nifti(tmp_path / "ct.nii", voxels.numpy(), grid.affine), tmp_path)
    mask = read_labels(get_mask_path(tmp_path, "ct"))
    restored = resample_volume(torch.from_numpy(mask.array), grid, scan.grid, nearest=True).numpy()
    assert mask.grid.matches(grid)
    assert (
        compute_dice(restored, load_array(get_mask_path(segmented, "ct")), 13)[LARGE_ORGANS].min()
        > 0.94
    )


def test_the_option_supplies_a_missing_orientation(small, small_mask, tmp_path):
    image = nib.Nifti1Image(small.array[::-1, ::-1], None)
    image.header.set_zooms(small.grid.spacing)
    nib.save(image, path := tmp_path / "bare.nii")
    assert "--orientation" in segment(path, tmp_path).failures[path]
    segment(path, tmp_path, orientation="lps")
    mask = nib.load(get_mask_path(tmp_path, "bare"))
    assert np.array_equal(mask.affine, nib.load(path).affine)
    assert np.count_nonzero(np.asarray(mask.dataobj)[::-1, ::-1] != small_mask.array) < 20


def test_flipped_arrays_are_rejected_and_situs_inversus_keeps_the_patients_sides(
    phantom, segmented, tmp_path
):
    scan = read_volume(phantom[0])
    flips = {"liver is on the left": 0, "spine is in front": 1, "upside down": 2}
    arrays = {symptom: np.flip(scan.array, axis) for symptom, axis in flips.items()}
    masks, failures = segment_arrays(tmp_path, arrays, scan.grid.affine)
    assert not masks
    assert all(symptom in failures[symptom].partition("flipped")[2] for symptom in flips)
    assert "--situs-inversus" in failures["liver is on the left"]

    masks, _ = segment_arrays(tmp_path, arrays, scan.grid.affine, situs_inversus=True)
    ((name, mask),) = masks.items()
    opposite_ids = np.array([0, 1, 3, 2, 4, 5, 6, 7, 8, 9, 10, 11, 13, 12], np.uint8)
    assert (
        np.count_nonzero(opposite_ids[mask[::-1]] != load_array(get_mask_path(segmented, "ct")))
        < 20
    )
    assert "situs inversus" in load_json(tmp_path / "out" / name / "report.json")["flags"]


def test_an_invalid_ct_volume_is_rejected_with_the_cause(small, tmp_path):
    noise = np.random.default_rng(0).normal(-1000, 10, small.grid.shape)
    cases = {
        "vectors": (np.stack([small.array] * 3, 3), "(40, 48, 32, 3)"),
        "three": (small.array[..., :3], "(40, 48, 3), and 5 or more are needed"),
        "air": (noise.astype(np.int16), "only air"),
        "mri": (generate_crop(0)[0], "not in Hounsfield units"),
    }
    masks, failures = segment_arrays(
        tmp_path, {k: v[0] for k, v in cases.items()}, small.grid.affine
    )
    assert not masks
    assert all(cause in failures[name] for name, (_, cause) in cases.items())


def test_padding_and_scaling_do_not_change_the_mask(phantom, segmented, tmp_path):
    scan = read_volume(phantom[0])
    arrays = {str(v): np.where(scan.array < -990, np.int16(v), scan.array) for v in (-3024, -32768)}
    scaled = nib.Nifti1Image((2 * (scan.array + 2000)).astype(np.uint16), scan.grid.affine)
    scaled.header.set_slope_inter(0.5, -2000)
    (tmp_path / "in").mkdir()
    nib.save(scaled, tmp_path / "in" / "scaled.nii")
    masks, _ = segment_arrays(tmp_path, arrays, scan.grid.affine)
    assert len(masks) == 3
    for mask in masks.values():
        assert mask.dtype == np.uint8
        assert np.array_equal(mask, load_array(get_mask_path(segmented, "ct")))


def test_a_few_nans_do_not_change_the_mask(small, tmp_path):
    clean = small.array.astype(np.float32)
    indices = [(x, 24, 16) for x in range(5, 40, 10)]
    for x, y, z in indices:
        clean[x - 1 : x + 2, y - 1 : y + 2, z - 1 : z + 2] = clean[x, y, z]
    with_nans = clean.copy()
    with_nans[tuple(np.transpose(indices))] = np.nan
    masks, _ = segment_arrays(tmp_path, {"clean": clean, "with_nans": with_nans}, small.grid.affine)
    assert masks["clean"].any()
    assert np.array_equal(masks["with_nans"], masks["clean"])


def test_an_mri_gives_the_same_mask_in_any_dtype(toy_unet, tmp_path):
    image = generate_crop(50)[0]
    levels = np.interp(image, (image.min(), image.max()), (0, 255)).astype(np.uint8)
    arrays = {"byte": levels, "word": levels * np.uint16(256), "float": levels / np.float32(256)}
    masks, _ = segment_arrays(tmp_path, arrays, np.eye(4), bundle=toy_unet)
    assert masks["byte"].any()
    assert all(np.array_equal(masks[n], masks["byte"]) for n in arrays)


def test_a_truncated_liver_has_its_visible_volume(phantom, tmp_path):
    scan = read_volume(phantom[0])
    ground_truth = load_array(phantom[1])
    top = int(np.median(np.nonzero(ground_truth == 6)[2])) - 4
    padded = np.where(np.arange(scan.grid.shape[2]) < top, scan.array, np.int16(-3024))
    segment_arrays(tmp_path, {"cut": scan.array[..., :top], "padded": padded}, scan.grid.affine)
    rows = {(r["scan"], r["structure"]): r for r in load_csv(tmp_path / "out" / "volumes.csv")}
    visible = np.count_nonzero(ground_truth[..., :top] == 6) * scan.grid.voxel_ml
    for name in ("cut", "padded"):
        statuses = [rows[name, organ]["status"] for organ in ("liver", "oesophagus")]
        assert statuses == ["cut off", "outside scan"]
        assert float(rows[name, "liver"]["volume_ml"]) == pytest.approx(visible, rel=0.1)


def remove_organ(organ, scan, labels):
    region = ndimage.binary_dilation(labels == organ) & np.isin(labels, [0, organ])
    fat = np.random.default_rng(0).normal(-100, 8, scan.grid.shape)
    return np.where(region, fat, scan.array).astype(np.int16)


def test_a_removed_organ_has_no_mask_and_the_other_kidney_keeps_its_side(phantom, tmp_path):
    scan = read_volume(phantom[0])
    ground_truth = load_array(phantom[1])
    arrays = {str(organ): remove_organ(organ, scan, ground_truth) for organ in (2, 3, 4)}
    masks, _ = segment_arrays(tmp_path, arrays, scan.grid.affine)
    for organ in (2, 3, 4):
        assert not (masks[str(organ)] == organ).any()
        kidneys = [label - 1 for label in (2, 3) if label != organ]
        assert compute_dice(masks[str(organ)], ground_truth, 13)[kidneys].min() > 0.85


@needs_real_data
def test_a_removed_organ_in_a_real_scan_is_absent_or_flagged(tmp_path):
    paths = [REAL_DATA / "btcv" / kind / "btcv_0035.nii.gz" for kind in ("images", "labels")]
    scan = read_volume(paths[0])
    ground_truth = load_array(paths[1])
    masks, _ = segment_arrays(
        tmp_path, {"ct": remove_organ(3, scan, ground_truth)}, scan.grid.affine
    )
    rows = {row["structure"]: row for row in load_csv(tmp_path / "out" / "volumes.csv")}
    assert rows["left_kidney"]["status"] in ("absent", "review")
    assert not (ground_truth == 4).any()
    assert rows["gallbladder"]["status"] in ("absent", "review")
    assert compute_dice(masks["ct"], ground_truth, 13)[1] > 0.9


@needs_real_data
def test_a_scan_with_severe_artefacts_is_rejected(tmp_path):
    scan = read_volume(REAL_DATA / "btcv" / "images" / "btcv_0035.nii.gz")
    streaks = 100 * np.sin(np.indices(scan.grid.shape[:2]).sum(0) * scan.grid.spacing[0] / 3)
    masks, failures = segment_arrays(
        tmp_path, {"ct": scan.array + streaks[..., None]}, scan.grid.affine
    )
    assert not masks
    assert "shows no abdomen" in failures["ct"]
