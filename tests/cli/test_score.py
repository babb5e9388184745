import shutil

import nibabel as nib
import numpy as np
import pytest

from shared_ops.cli.main import main
from shared_ops.workflows.score import score
from shared_ops.workflows.segment import segment
from tests.helpers import load_array, load_csv, save_nifti


def make_slabs(*ids):
    """Slabs of four voxels along x, with these ids."""
    return np.repeat(np.array(ids, np.uint8), 4)[:, None, None] * np.ones((1, 5, 6), np.uint8)


def run_score(capsys, *arguments):
    status = main(["score", *map(str, arguments)])
    return status, "".join(capsys.readouterr())


def test_organ_absent_from_one_mask_scores_zero_and_from_both_is_omitted(tmp_path, capsys):
    save_nifti(tmp_path / "p/a_seg.nii.gz", make_slabs(1, 1, 2, 0))
    save_nifti(tmp_path / "t/a.nii", make_slabs(1, 0, 2, 3))
    save_nifti(tmp_path / "p/b.nii.gz", make_slabs(1, 0, 0, 0))
    save_nifti(tmp_path / "t/b.nii", make_slabs(1, 0, 0, 0))
    save_nifti(tmp_path / "t/c.nii", make_slabs(1))
    status, text = run_score(capsys, tmp_path / "p", tmp_path / "t", "-o", tmp_path / "out")
    assert status == 0
    assert "Not scored: 1" in text
    cases = load_csv(tmp_path / "out/scores.csv")
    summary = load_csv(tmp_path / "out/summary.csv")
    assert [(row["scan"], row["structure"]) for row in cases] == list(
        zip("aaab", "1231", strict=True)
    )
    assert [float(row["dice"]) for row in cases] == pytest.approx([2 / 3, 1, 0, 1])
    assert (cases[0]["hd95_mm"], cases[2]["hd95_mm"], cases[2]["surface_dice"]) == (
        "4.0",
        "",
        "0.0",
    )
    assert float(summary[-1]["dice"]) == pytest.approx((5 / 9 + 1) / 2)
    assert summary[-1]["one_sided"] == "1"


def test_mapping_merges_and_renames_labels(tmp_path):
    predicted = save_nifti(tmp_path / "p.nii", make_slabs(2, 3, 6, 7))
    truth = save_nifti(tmp_path / "t.nii", make_slabs(1, 1, 2, 0))
    cases = score(predicted, truth, mapping="both kidneys: 2+3=1, 6=2").cases
    assert [(case["structure"], case["dice"]) for case in cases] == [("both kidneys", 1), ("6", 1)]


@pytest.mark.parametrize(
    "truth", [(17, 53, 0, 0, 0), (0, 0, 1, 0, 9), (2, 1, 3, 4, 5), (1, 0, 0, 0, 0)]
)
def test_mismatched_label_sets_are_rejected(tmp_path, capsys, truth):
    paths = (
        save_nifti(tmp_path / "p.nii", make_slabs(1, 2, 3, 4, 5)),
        save_nifti(tmp_path / "t.nii", make_slabs(*truth)),
    )
    status, text = run_score(capsys, *paths, "-o", tmp_path / "out")
    assert status == 2
    assert "label sets differ" in text
    assert "--map" in text
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("mapping", ["1", "1=x", "1=0", "1=1,1=2", ""])
def test_invalid_mapping_is_rejected(tmp_path, capsys, mapping):
    path = save_nifti(tmp_path / "a.nii", make_slabs(1, 2))
    status, text = run_score(capsys, path, path, "--map", mapping)
    assert status == 2
    assert text.startswith("error: --map")


def test_axis_order_may_differ_but_not_the_grid(tmp_path, capsys):
    truth = save_nifti(tmp_path / "t.nii", make_slabs(1, 2, 0))
    nib.save(nib.load(truth).as_reoriented([[1, -1], [2, 1], [0, 1]]), tmp_path / "reoriented.nii")
    assert score(tmp_path / "reoriented.nii", truth).summary[-1]["dice"] == 1
    status, text = run_score(
        capsys, save_nifti(tmp_path / "p.nii", make_slabs(1, 2, 0), np.diag([2, 1, 1, 1])), truth
    )
    assert status == 1
    assert "p.nii: not on the grid" in text


def test_prediction_without_ground_truth_is_an_error(tmp_path, capsys):
    save_nifti(tmp_path / "p/a.nii", make_slabs(1))
    save_nifti(tmp_path / "t/b.nii", make_slabs(1))
    assert "no true mask named a" in run_score(capsys, tmp_path / "p", tmp_path / "t")[1]


def test_label_names_come_from_the_report(phantom, segmented, tmp_path, capsys):
    status, text = run_score(capsys, segmented, phantom[1].parent)
    assert status == 0
    assert "\nliver " in text
    labels = load_array(phantom[1])
    labels[0] = 14
    extended_truth = save_nifti(tmp_path / "ct.nii", labels, nib.load(phantom[1]).affine)
    assert "true ids [14] are never predicted" in run_score(capsys, segmented, extended_truth)[1]


@pytest.mark.parametrize(("truth", "expected_dice"), [((0, 0, 4), 1 / 3), ((1, 3, 4), 2 / 4)])
def test_false_positives_and_a_swapped_side_are_scored(tmp_path, truth, expected_dice):
    paths = (
        save_nifti(tmp_path / "p.nii", make_slabs(1, 2, 4)),
        save_nifti(tmp_path / "t.nii", make_slabs(*truth)),
    )
    assert score(*paths).summary[-1]["dice"] == pytest.approx(expected_dice)


def test_nested_output_directory_is_ignored(segmented, phantom, tmp_path):
    output_directory = shutil.copytree(segmented, tmp_path / "out")
    shutil.copy(phantom[0], shutil.copytree(segmented, output_directory / "demo"))
    assert main(["score", str(output_directory), str(phantom[1].parent)]) == 0


def test_scan_that_failed_in_the_latest_run_is_not_scored(crops, toy_unet, tmp_path, capsys):
    for directory in ("scans", "truth"):
        (tmp_path / directory).mkdir()
        for name in ("good", "damaged_later", "damaged"):
            source = crops / ("images" if directory == "scans" else "labels") / "s7.nii"
            shutil.copyfile(source, tmp_path / directory / f"{name}.nii")
    for name in ("damaged", "damaged_later"):
        (tmp_path / "scans" / f"{name}.nii").write_text("no scan")
        assert name in str(segment(tmp_path / "scans", tmp_path / "out", toy_unet).failures)
    scores = score(tmp_path / "out", tmp_path / "truth")
    assert {case["scan"] for case in scores.cases} == {"good"}
    assert scores.failures.keys() == {"damaged", "damaged_later"}
    assert scores.summary[-1]["failed"] == 2
    assert not scores.unmatched
    old_mask = tmp_path / "out/damaged_later/damaged_later_seg.nii.gz"
    status, text = run_score(capsys, old_mask, tmp_path / "truth/damaged_later.nii")
    assert status == 1
    assert "every scan failed" in text
