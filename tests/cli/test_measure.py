import json

import nibabel as nib
import numpy as np
import pytest

from shared_ops.cli.main import main
from shared_ops.datasets.domains import list_cohort
from shared_ops.phantom.crops import generate_crop
from shared_ops.phantom.dicom import write_series
from shared_ops.workflows.score import score
from shared_ops.workflows.segment import segment
from tests.helpers import (
    HEAD_FIRST,
    get_mask_path,
    load_array,
    load_csv,
    load_json,
    run_abdomen,
    save_nifti,
)
from tests.toy_mri import generate_head


def find_rows(output_directory, **expected_cells):
    return [
        row
        for row in load_csv(output_directory / "volumes.csv")
        if row.items() >= expected_cells.items()
    ]


@pytest.fixture
def output_directory(small, tmp_path):
    """The results of a CSV list with a NIfTI scan, a DICOM scan and a missing file."""
    save_nifti(tmp_path / "a.nii", small.array, small.grid.affine)
    write_series(small.array, small.grid, tmp_path / "b" / "ct", Manufacturer="Acme", KVP=120)
    text = "Study ID;Path;status;Change\n007;a.nii;=ill;-1,5\n008;b;well;2\n009;c.nii;;\n"
    (tmp_path / "list.csv").write_text(text)
    assert run_abdomen(tmp_path / "list.csv", "-o", tmp_path / "out") == 1
    return tmp_path / "out"


def test_rows_include_the_input_list_columns_also_for_failures(output_directory, tmp_path):
    (nifti_row,) = find_rows(output_directory, scan="a", label="6")
    (dicom_row,) = find_rows(output_directory, scan="ct", label="6")
    (missing_row,) = find_rows(output_directory, label="")
    assert [row["Study ID"] for row in (nifti_row, dicom_row, missing_row)] == ["007", "008", "009"]
    assert (nifti_row["list_status"], nifti_row["Change"], nifti_row["phase"]) == (
        "'=ill",
        "-1,5",
        "noncontrast",
    )
    assert (dicom_row["manufacturer"], float(dicom_row["kvp"]), dicom_row["voxel_mm"]) == (
        "Acme",
        120,
        "3 x 3 x 3",
    )
    assert (missing_row["status"], missing_row["cause"], missing_row["source"]) == (
        "failed",
        "no such file",
        str(tmp_path / "c.nii"),
    )
    assert missing_row["scan"] == "c"
    assert nifti_row["weights_sha256"] == missing_row["weights_sha256"] != ""

    (tmp_path / "list.csv").write_text("path,Study ID\na.nii,1\n")
    assert segment(tmp_path / "list.csv", output_directory).kept
    assert len(find_rows(output_directory, **{"Study ID": "1"})) == 13
    (output_directory / "volumes.csv").write_text(
        (output_directory / "volumes.csv").read_text().replace("\n", ",user\n")
    )
    assert run_abdomen(tmp_path / "list.csv", "-o", output_directory) == 2


def test_edited_mask_is_measured_marked_and_never_overwritten(output_directory, tmp_path):
    path = get_mask_path(output_directory, "a")
    untouched = find_rows(output_directory, scan="ct")
    mask = nib.load(path)
    preview_bytes = (output_directory / "a" / "preview.png").read_bytes()
    labels = np.where(load_array(path) == 6, 1, load_array(path)).astype(np.float32)
    nib.save(nib.Nifti1Image(labels, mask.affine).as_reoriented(HEAD_FIRST), path)
    edited = path.read_bytes()
    (output_directory / "ct" / "preview.png").unlink()
    assert main(["measure", str(output_directory)]) == 0
    (spleen,) = find_rows(output_directory, scan="a", label="1")
    (liver,) = find_rows(output_directory, scan="a", label="6")
    assert float(spleen["volume_ml"]) == pytest.approx((labels == 1).sum() * 0.027, abs=0.001)
    assert (liver["status"], spleen["edited"], spleen["quality"]) == ("outside scan", "yes", "")
    assert (output_directory / "a" / "preview.png").read_bytes() != preview_bytes
    assert find_rows(output_directory, scan="ct") == untouched
    assert run_abdomen(tmp_path / "a.nii", "-o", output_directory) == 0
    assert find_rows(output_directory, scan="a", label="1") == [spleen]
    assert run_abdomen(tmp_path / "a.nii", "-o", output_directory, "--split") == 0
    assert path.read_bytes() == edited
    assert find_rows(output_directory, scan="a", label="1") == [spleen]


def test_mask_on_another_grid_fails_until_it_is_restored(output_directory):
    content = (path := get_mask_path(output_directory, "a")).read_bytes()
    save_nifti(path, load_array(path)[1:], nib.load(path).affine)
    assert main(["measure", str(output_directory)]) == 1
    assert not find_rows(output_directory, scan="a", label="6")
    path.write_bytes(content)
    assert main(["measure", str(output_directory)]) == 0
    assert len(find_rows(output_directory, scan="a", edited="no")) == 13


def test_measure_counts_the_failures_of_earlier_runs(output_directory, capsys):
    assert main(["measure", str(output_directory)]) == 0
    assert "Failed: 1." in capsys.readouterr().out


def test_exclusion_list_applies_until_it_is_replaced(output_directory, tmp_path, capsys):
    def run_with_exclusions(text):
        (tmp_path / "x.csv").write_text(text)
        return main(["measure", str(output_directory), "--exclude", str(tmp_path / "x.csv")])

    assert run_with_exclusions("Scan;Reason\na;motion\n") == 0
    assert run_abdomen(tmp_path / "a.nii", "-o", output_directory) == 0
    (row,) = find_rows(output_directory, scan="a")
    assert (row["status"], row["cause"], row["volume_ml"]) == ("excluded", "motion", "")
    assert "<h3>a</h3>" not in (output_directory / "index.html").read_text()
    assert run_with_exclusions("b/ct\n") == 0
    assert len(find_rows(output_directory, scan="a")) == 13
    assert len(find_rows(output_directory, scan="ct")) == 1
    assert run_with_exclusions("typo\n") == 2
    assert "typo" in capsys.readouterr().err


def test_bids_root_yields_raw_t1_scans_with_subject_and_scanner(toy_unet, tmp_path):
    root = tmp_path / "bids"
    image = generate_crop(50)[0]
    raw = ["sub-01/ses-a/anat/sub-01_ses-a_run-2_T1w", "sub-01/ses-b/anat/sub-01_ses-b_T1w"]
    ignored = ["sub-02/anat/sub-02_T2w", "derivatives/x/sub-01/anat/sub-01_T1w"]
    for name in raw + ignored:
        save_nifti(root / f"{name}.nii.gz", image)
    (root / "dataset_description.json").write_text("{}")
    (root / "T1w.json").write_text(json.dumps({"ManufacturersModelName": "all", "EchoTime": None}))
    (root / f"{raw[0]}.json").write_text(
        json.dumps({"ManufacturersModelName": "M", "EchoTime": 0.003})
    )
    assert list(segment(root, tmp_path / "out", toy_unet).failures) == [root / "sub-02"]
    assert "without T1w" in find_rows(tmp_path / "out", scan="sub-02", status="failed")[0]["cause"]
    keys = ("subject", "session", "run", "model", "echo_ms", "intracranial_note")
    assert [[row[key] for key in keys] for row in find_rows(tmp_path / "out", label="1")] == [
        ["01", "a", "2", "M", "3", "the scan is a crop"],
        ["01", "b", "", "all", "", "the scan is a crop"],
    ]
    assert list(list_cohort(root).values()) == ["sub-01", "sub-01", "sub-02"]
    assert (
        "without T1w"
        in segment(root / "sub-02", tmp_path / "out", toy_unet).failures[root / "sub-02"]
    )


def test_intracranial_volume_scales_with_head_size_and_requires_a_skull(toy_unet, tmp_path):
    image, _, affine = generate_head(skull=True)
    for name, zoom in (("whole", 1), ("small", 0.9)):
        save_nifti(tmp_path / "in" / f"{name}.nii", image, np.diag([zoom] * 3 + [1]) @ affine)
    save_nifti(tmp_path / "in" / "stripped.nii", generate_head()[0], affine)
    segment(tmp_path / "in", tmp_path, toy_unet)
    whole, small, stripped = (
        load_json(tmp_path / name / "report.json") for name in ("whole", "small", "stripped")
    )
    assert 1500 < whole["intracranial_ml"] < 2200
    assert small["intracranial_ml"] / whole["intracranial_ml"] == pytest.approx(0.9**3, rel=0.02)
    assert "intracranial_ml" not in stripped
    assert "stripped" in stripped["intracranial_note"]


def test_score_writes_signed_errors_limits_of_agreement_and_a_plot(tmp_path):
    image = np.arange(10, dtype=np.int16)[:, None, None] * np.full((1, 5, 5), 10, np.int16)
    for name, length in (("a", 5), ("b", 7)):
        for directory, array in (("p", image < 10 * length), ("t", image < 40), ("i", image)):
            save_nifti(
                tmp_path / directory / f"{name}.nii", array.astype(np.int16), np.diag([10, 2, 2, 1])
            )
    for _ in range(2):
        scores = score(tmp_path / "p", tmp_path / "t", tmp_path / "out", images=tmp_path / "i")
    ml, percent, hu = scores.bias
    assert (ml["bias"], percent["bias"], hu["bias"]) == pytest.approx((2, 50, 10))
    assert (ml["lower_limit"], ml["upper_limit"]) == pytest.approx(
        2 + 1.96 * 2**0.5 * np.array([-1, 1])
    )
    assert (tmp_path / "out" / "bland_altman.png").stat().st_size > 5000


def test_user_columns_persist_through_a_retry_and_a_dry_run(output_directory, small, tmp_path):
    save_nifti(tmp_path / "c.nii", small.array, small.grid.affine)
    assert run_abdomen(output_directory / "failures.csv", "-o", output_directory) == 0
    assert find_rows(output_directory, scan="c")[0]["Study ID"] == "009"
    assert "list_cause" not in find_rows(output_directory)[0]
    (tmp_path / "l.csv").write_text("path,reason,status,list_status\nc.nii,pain,1,2\n")
    assert run_abdomen(tmp_path / "l.csv", "-o", tmp_path / "new", "--dry-run") == 0
    assert run_abdomen(tmp_path / "new" / "scans.csv", "-o", tmp_path / "new") == 0
    *_, reason, status, other = find_rows(tmp_path / "new")[0].items()
    assert [reason, status, other] == [
        ("reason", "pain"),
        ("list_list_status", "1"),
        ("list_status", "2"),
    ]


def test_changed_scan_fails_and_a_deleted_auxiliary_file_does_not(
    output_directory, small, tmp_path
):
    (output_directory / "ct" / "itksnap_labels.txt").unlink()
    (output_directory / "a" / "preview.png").unlink()
    save_nifti(tmp_path / "a.nii", small.array + 60, small.grid.affine)
    assert main(["measure", str(output_directory)]) == 1
    assert len(find_rows(output_directory, scan="ct")) == 13
    assert "has changed since" in find_rows(output_directory, scan="a")[0]["cause"]
