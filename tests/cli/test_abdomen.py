import shutil
import subprocess
import sys

import nibabel as nib
import numpy as np
import pytest
import torch
from PIL import Image
from scipy.spatial.transform import Rotation

from shared_ops.cli.main import main
from shared_ops.images.geometry import Grid, make_working_grid
from shared_ops.images.resample import resample_volume
from shared_ops.io.reader import read_volume
from shared_ops.metrics.overlap import compute_dice
from shared_ops.outputs.result_writer import ResultWriter
from tests.helpers import load_array, load_csv, load_json, run_abdomen, save_nifti

LARGE_ORGANS = [0, 1, 2, 5]


def load_volume_rows(output_directory):
    return load_csv(output_directory / "volumes.csv")


def test_reports_and_tables_match_the_mask(phantom, segmented):
    scan = nib.load(phantom[0])
    mask = nib.load(segmented / "ct" / "ct_seg.nii.gz")
    assert mask.get_data_dtype() == np.uint8
    assert np.array_equal(mask.affine, scan.affine)
    labels = np.asarray(mask.dataobj)
    assert compute_dice(labels, load_array(phantom[1]), 13)[LARGE_ORGANS].min() > 0.85
    liver = load_json(segmented / "ct" / "report.json")["structures"][5]
    assert liver["volume_ml"] == pytest.approx((labels == 6).sum() * 2 * 2.2 * 4 / 1000, abs=0.01)
    cells = {key: "" if value is None else str(value) for key, value in liver.items()}
    expected = {"scan": "ct", "phase": "noncontrast"} | cells
    assert load_volume_rows(segmented)[5].items() >= expected.items()
    assert 15 < float(load_volume_rows(segmented)[7]["diameter_mm"]) < 30
    assert Image.open(segmented / "ct" / "preview.png").width > 1000


def test_labels_are_invariant_to_axis_order(phantom, segmented, tmp_path):
    reoriented = nib.load(phantom[0]).as_reoriented([[2, -1], [0, -1], [1, 1]])
    nib.save(reoriented, tmp_path / "ct.nii")
    assert run_abdomen(tmp_path / "ct.nii", "-o", tmp_path) == 0
    mask = nib.load(tmp_path / "ct" / "ct_seg.nii.gz")
    assert np.array_equal(mask.affine, nib.load(tmp_path / "ct.nii").affine)
    labels = np.asarray(nib.as_closest_canonical(mask).dataobj)
    assert np.count_nonzero(labels != load_array(segmented / "ct" / "ct_seg.nii.gz")) < 20


@pytest.mark.parametrize("degrees", [0, 35])
def test_labels_are_robust_to_spacing_and_rotation(phantom, segmented, tmp_path, degrees):
    scan = read_volume(phantom[0])
    grid = make_working_grid(scan.grid, (1.3, 1.3, 2.0))
    rotation = Rotation.from_euler("z", degrees, degrees=True).as_matrix()
    centre = grid.corners.mean(0)
    grid = Grid(
        grid.shape, nib.affines.from_matvec(rotation, centre - rotation @ centre) @ grid.affine
    )
    voxels = resample_volume(torch.from_numpy(scan.array + 1000), scan.grid, grid) - 1000
    assert (
        run_abdomen(save_nifti(tmp_path / "ct.nii", voxels.numpy(), grid.affine), "-o", tmp_path)
        == 0
    )
    labels = torch.from_numpy(load_array(tmp_path / "ct" / "ct_seg.nii.gz"))
    resampled = resample_volume(labels, grid, scan.grid, nearest=True).numpy()
    assert (
        compute_dice(resampled, load_array(segmented / "ct" / "ct_seg.nii.gz"), 13)[
            LARGE_ORGANS
        ].min()
        > 0.94
    )


@pytest.fixture
def bad_scans(dataset, tmp_path):
    directory = tmp_path / "bad"
    voxels = load_array(dataset / "image0.nii.gz")
    save_nifti(directory / "flat.nii", voxels[0])
    save_nifti(directory / "shifted.nii", voxels + 1024)
    (directory / "cut.nii.gz").write_bytes((dataset / "image0.nii.gz").read_bytes()[:9000])
    (directory / "empty").mkdir()
    return directory


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("missing.nii.gz", "no such file"),
        ("cut.nii.gz", "truncated"),
        ("flat.nii", "not 3D"),
        ("shifted.nii", "not in Hounsfield units"),
        ("empty", "a directory without NIfTI"),
    ],
)
def test_invalid_file_gives_one_error_line_and_no_output(bad_scans, tmp_path, capfd, name, cause):
    assert run_abdomen(bad_scans / name, "-o", tmp_path / "out") == 1
    (line,) = capfd.readouterr().err.splitlines()
    assert line.startswith(f"error: {bad_scans / name}: {cause}")
    assert not (tmp_path / "out").exists()


def test_invalid_scans_do_not_abort_a_directory(bad_scans, dataset, tmp_path, capsys):
    shutil.copy(dataset / "image0.nii.gz", bad_scans / "good.nii.gz")
    assert run_abdomen(bad_scans, "-o", tmp_path / "out") == 1
    assert "Segmented 1 of 4" in capsys.readouterr().out
    assert {path.name for path in (tmp_path / "out").iterdir()} == {
        "good",
        "volumes.csv",
        "failures.csv",
        "cohort.json",
        "index.html",
    }


def test_later_runs_add_results_without_overwriting_others(dataset, tmp_path):
    for study in "ab":
        (tmp_path / study).mkdir()
        shutil.copy(dataset / "image0.nii.gz", tmp_path / study / "ct.nii.gz")
        assert run_abdomen(tmp_path / study, "-o", tmp_path / "out") == 0
    assert run_abdomen(tmp_path, "-o", tmp_path / "out") == 0
    assert [row["scan"] for row in load_volume_rows(tmp_path / "out")] == ["b_ct"] * 13 + [
        "ct"
    ] * 13
    assert load_json(tmp_path / "out/ct/report.json")["source"] == str(tmp_path / "a/ct.nii.gz")


def test_special_characters_in_paths_are_not_evaluated(dataset, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(dataset / "image0.nii.gz", "@1+1#.nii.gz")
    assert run_abdomen("@1+1#.nii.gz", "-o", "$out") == 0
    assert load_volume_rows(tmp_path / "$out")[0]["scan"] == "'@1+1#"


def test_user_table_is_not_overwritten(dataset, tmp_path, capsys):
    (tmp_path / "volumes.csv").write_text("user data")
    assert run_abdomen(dataset / "image0.nii.gz", "-o", tmp_path) == 2
    assert f"error: {tmp_path / 'volumes.csv'}: " in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["user data"]


def test_failed_write_leaves_no_partial_result(dataset, tmp_path, monkeypatch, capsys):
    def raise_disk_full(*arguments):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(ResultWriter, "_build_report", raise_disk_full)
    assert run_abdomen(dataset / "image0.nii.gz", "-o", tmp_path) == 1
    assert "No space left" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_directory_without_bundle_is_rejected(dataset, tmp_path, capsys):
    assert main(["segment", str(dataset), "-o", str(tmp_path), "--bundle", str(dataset)]) == 2
    assert "metadata.json: No such file" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("code", "unexpected_modules"),
    [
        ("from shared_ops.cli.main import build_parser; build_parser().format_help()", "torch"),
        ("import shared_ops.cli.execution, shared_ops.workflows.register", "monai"),
        (
            "from shared_ops.cli.startup import *; prepare_process(True);"
            "import shared_ops.cli.execution, shared_ops.workflows.segment",
            "itk mlflow matplotlib pandas pydicom torch._dynamo",
        ),
    ],
)
def test_startup_does_not_import_slow_modules(code, unexpected_modules):
    command = [sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"]
    modules = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert not set(modules) & set(unexpected_modules.split())
