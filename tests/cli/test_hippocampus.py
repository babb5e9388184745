import nibabel as nib
import numpy as np
import pytest

from shared_ops.cli.main import main
from shared_ops.io.reader import read_volume
from shared_ops.metrics.overlap import compute_binary_dice, compute_dice
from shared_ops.phantom.crops import generate_crop
from shared_ops.transforms import ToCropsd
from tests.helpers import (
    REAL_DATA,
    load_array,
    load_csv,
    load_json,
    needs_real_data,
    run_config,
    save_nifti,
)
from tests.toy_mri import generate_head


def run_hippocampus(directory, bundle=None):
    options = ["--bundle", str(bundle)] if bundle else []
    status = main(["hippocampus", str(directory / "in"), "-o", str(directory / "out"), *options])
    return status, {
        path.parent.name: load_array(path) for path in directory.glob("out/*/*_seg.nii.gz")
    }


def test_mask_is_invariant_to_scale_nan_axis_order_and_spacing(toy_unet, tmp_path):
    image, label = generate_crop(50)
    with_nan = image.copy()
    with_nan[0, 0, :3] = np.nan
    for name, array in {"original": image, "rescaled": image / 1e6, "with_nan": with_nan}.items():
        save_nifti(tmp_path / f"in/{name}.nii", array)
    reoriented = nib.Nifti1Image(image, np.eye(4)).as_reoriented(
        np.array([[2, -1], [0, 1], [1, -1]])
    )
    nib.save(reoriented, tmp_path / "in/reoriented.nii")
    save_nifti(tmp_path / "in/fine.nii", image.repeat(2, 1), np.diag([1, 0.5, 1, 1]))
    status, masks = run_hippocampus(tmp_path, toy_unet)
    assert status == 0
    assert compute_dice(masks["original"], label, 2).min() > 0.8
    masks["fine"] = masks["fine"][:, ::2]
    masks["reoriented"] = (
        nib.as_closest_canonical(nib.load(tmp_path / "out/reoriented/reoriented_seg.nii.gz"))
        .get_fdata()
        .astype(np.uint8)
    )
    for name, mask in masks.items():
        assert compute_binary_dice(mask, masks["original"]) > (0.95 if name == "fine" else 0.998), (
            name
        )
    # The network input is the same for finer voxels; only the mask is upsampled.
    fine = ToCropsd([1, 1, 1], [], "cpu")({"scan": read_volume(tmp_path / "in/fine.nii")})
    assert np.allclose(fine["image"][0], image, atol=0.01)
    assert (
        0
        < load_json(tmp_path / "out/rescaled/report.json")["structures"][0]["mean_intensity"]
        < 1e-3
    )
    assert not (tmp_path / "out/sides.csv").exists()


def test_head_gives_both_sides_and_mirroring_swaps_them(toy_unet, tmp_path):
    image, label, affine = generate_head(skull=True)
    save_nifti(tmp_path / "in/head.nii", image, affine)
    save_nifti(tmp_path / "in/mirrored.nii", image[::-1], affine)
    status, masks = run_hippocampus(tmp_path, toy_unet)
    assert status == 0
    assert compute_dice(masks["head"], label, 4).min() > 0.7
    head, mirrored = load_csv(tmp_path / "out/sides.csv")
    left = float(head["left_ml"])
    right = float(head["right_ml"])
    assert float(mirrored["right_ml"]) == pytest.approx(left, rel=0.02)
    assert float(mirrored["left_ml"]) == pytest.approx(right, rel=0.02)
    assert float(head["asymmetry_percent"]) == round(200 * (left - right) / (left + right), 1) > 15
    names = [row["structure"] for row in load_json(tmp_path / "out/head/report.json")["structures"]]
    assert names == ["left_anterior", "left_posterior", "right_anterior", "right_posterior"]


def test_mask_truncated_by_the_head_crop_is_marked(toy_unet, tmp_path):
    image, _, affine = generate_head(2)
    options = {
        "dataset_dir": save_nifti(tmp_path / "head.nii", image, affine),
        "output_dir": tmp_path / "out",
    }
    run_config(toy_unet, "run", "inference", head_crop_mm=[40, 24, 40], **options)
    sides = load_json(tmp_path / "out/head/report.json")["sides"]
    assert (sides["status"], sides["asymmetry_percent"]) == ("cut off", None)


def test_scan_without_hippocampus_gets_an_error_and_no_mask(phantom, tmp_path, capsys):
    save_nifti(tmp_path / "in/noise.nii", np.random.default_rng(0).random((36, 50, 36), np.float32))
    save_nifti(tmp_path / "in/mask.nii", generate_crop(0)[1])
    save_nifti(tmp_path / "in/thick.nii", generate_crop(0)[0][..., ::4], np.diag([1, 1, 4, 1]))
    (tmp_path / "in/ct.nii.gz").symlink_to(phantom[0])
    assert run_hippocampus(tmp_path) == (1, {})
    errors = capsys.readouterr().err
    for cause in ("noise.nii: found no hippocampus", "mask.nii: has only 3", "ct.nii.gz: in Houns"):
        assert cause in errors
    assert "thick.nii: has slices of 4 mm" in errors


@needs_real_data
def test_pretrained_model_segments_both_sides_and_a_head(tmp_path):
    case = load_json(REAL_DATA / "hippocampus/split.json")["validation"][0]
    image, label = (load_array(REAL_DATA / "hippocampus" / case[key]) for key in ("image", "label"))
    save_nifti(tmp_path / "in/left.nii", image)
    save_nifti(tmp_path / "in/right.nii", image[::-1])
    brain, truth = (
        REAL_DATA / f"oasis/brains/{kind}/oasis_1000.nii.gz" for kind in ("images", "labels")
    )
    (tmp_path / "in/head.nii.gz").symlink_to(brain)
    status, masks = run_hippocampus(tmp_path)
    assert status == 0
    assert compute_dice(masks["left"], label.astype(np.uint8), 2).min() > 0.85
    assert np.array_equal(masks["right"][::-1], masks["left"])
    assert compute_dice((masks["head"] + 1) // 2, load_array(truth), 2).min() > 0.78
