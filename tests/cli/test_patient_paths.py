import json
import re

import nibabel as nib
import pytest

from shared_ops.cli.main import main
from shared_ops.inputs.redaction import find_replacements
from shared_ops.io.pseudonyms import redact_strings, resolve_path
from shared_ops.phantom.dicom import write_series
from shared_ops.workflows.score import score
from shared_ops.workflows.segment import segment
from tests.helpers import get_mask_path, load_array, load_csv, load_json, run_abdomen, save_nifti

PATIENT = {"PatientName": "Quixote^Jane", "PatientID": "MRN4711"}
DIRECTORY = "QUIXOTE_JANE_MRN4711"


def find_leaks(output_directory):
    pattern = re.compile(rb"quixote|mrn4711", re.I)
    paths = output_directory.rglob("*")
    contents = {
        path: path.name.encode() + (path.read_bytes() if path.is_file() else b"") for path in paths
    }
    return [path.name for path, content in contents.items() if pattern.search(content)]


@pytest.fixture
def dicom_files(small, tmp_path):
    paths = write_series(small.array, small.grid, tmp_path / "in" / DIRECTORY, **PATIENT)
    return [path.rename(path.with_name(f"Quixote {path.name}.dcm")) for path in paths]


def test_only_the_key_file_contains_the_path_and_the_scan_stays_resolvable(
    dicom_files, tmp_path, capsys
):
    output_directory = tmp_path / "out" / "Quixote"
    assert run_abdomen(tmp_path / "in", "-o", output_directory, "--dry-run") == 0
    assert (
        run_abdomen(
            output_directory / "scans.csv",
            "-o",
            output_directory,
            "--key-file",
            tmp_path / "key.csv",
        )
        == 0
    )
    (key,) = load_csv(tmp_path / "key.csv")
    assert key["source"] == str(dicom_files[0].parent)
    assert segment(tmp_path / "in", output_directory).kept == {dicom_files[0].parent}

    mask = get_mask_path(output_directory, key["scan"])
    save_nifti(mask, load_array(mask) * (load_array(mask) != 7), nib.load(mask).affine)
    assert main(["measure", str(output_directory)]) == 0
    assert {row["edited"] for row in load_csv(output_directory / "volumes.csv")} == {"yes"}
    score(mask, mask)
    assert "no HU error" not in capsys.readouterr().err
    assert not find_leaks(output_directory)


def test_a_failure_is_redacted_and_can_be_retried_from_its_table(dicom_files, tmp_path):
    output_directory = tmp_path / "out"
    content = dicom_files[9].read_bytes()
    dicom_files[9].write_bytes(content[:200])
    (tmp_path / "in" / "Quixote.nii").write_text("damaged")
    assert run_abdomen(tmp_path / "in", "-o", output_directory) == 1
    assert len(load_csv(output_directory / "failures.csv")) == 2
    assert not find_leaks(output_directory)
    dicom_files[9].write_bytes(content)
    assert list(segment(output_directory / "failures.csv", output_directory).results) == [
        dicom_files[0].parent
    ]
    assert len(load_csv(output_directory / "failures.csv")) == 1
    assert not find_leaks(output_directory)


def test_format_1_opens_and_keeps_its_names_columns_and_edits(dicom_files, tmp_path, monkeypatch):
    output_directory = tmp_path / "out"
    (tmp_path / "list.csv").write_text(f"path,group\nin/{DIRECTORY},control\n")
    with monkeypatch.context() as patch:
        patch.setattr("shared_ops.inputs.redaction.normalize_tokens", lambda tokens: frozenset())
        segment(tmp_path / "list.csv", output_directory)
    manifest = load_json(output_directory / "cohort.json")
    del manifest["skipped"]
    (output_directory / "cohort.json").write_text(json.dumps(manifest | {"cohort_format": 1}))
    report_path = output_directory / DIRECTORY / "report.json"
    report_path.write_text(json.dumps(load_json(report_path) | {"report_format": 1}))
    mask = get_mask_path(output_directory, DIRECTORY)
    save_nifti(mask, load_array(mask) * (load_array(mask) != 7), nib.load(mask).affine)

    assert main(["measure", str(output_directory)]) == 0
    assert segment(tmp_path / "in", output_directory).kept
    rows = load_csv(output_directory / "volumes.csv")
    assert {(row["scan"], row["group"], row["edited"]) for row in rows} == {
        (DIRECTORY, "control", "yes")
    }
    assert DIRECTORY not in rows[0]["source"]
    assert load_json(output_directory / "cohort.json")["cohort_format"] == 2


def test_replacements_apply_to_keys_and_to_file_names_in_messages(dicom_files):
    directory = dicom_files[0].parent
    causes = {str(directory): f"a gap after {dicom_files[0].name}, in {directory}"}
    ((source, cause),) = redact_strings(causes, find_replacements([directory])).items()
    assert resolve_path(source) == directory
    assert cause == f"a gap after [redacted], in {source}"
    assert DIRECTORY not in source
