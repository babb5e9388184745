import os
import shutil
import signal
import subprocess
import sys
import threading
from unittest.mock import Mock

import pytest
import torch

from shared_ops.bundling import config_context
from shared_ops.bundling.shipped import ABDOMEN
from shared_ops.engines import inference_engine
from shared_ops.outputs.result_writer import ResultWriter
from shared_ops.transforms import ReadScand
from shared_ops.workflows.segment import segment
from tests.helpers import get_mask_path, load_array, load_csv, run_abdomen, run_config, save_nifti


@pytest.fixture
def cohort(small, tmp_path):
    for name in "abc":
        save_nifti(tmp_path / "in" / f"{name}.nii", small.array, small.grid.affine)
    return tmp_path / "in", tmp_path / "out"


def segment_and_list_processed(*arguments, **options):
    result = segment(*arguments, **options)
    assert not result.failures
    return "".join(path.stem for path in result.results if path not in result.kept)


def list_measured_scans(output_directory):
    return "".join(
        dict.fromkeys(
            row["scan"] for row in load_csv(output_directory / "volumes.csv") if row["label"]
        )
    )


def test_only_changed_scans_are_reprocessed(cohort, small, tmp_path):
    scans, output_directory = cohort
    run_config(
        "contrastmix_refine",
        "inference",
        "inference",
        dataset_dir=scans,
        output_dir=output_directory,
    )
    assert segment_and_list_processed(scans, output_directory) == ""
    save_nifti(scans / "a.nii", small.array + 1, small.grid.affine)
    (output_directory / "b" / "preview.png").unlink()
    assert segment_and_list_processed(scans, output_directory) == "ab"

    single_scan = scans / "c.nii"
    bundle = shutil.copytree(ABDOMEN, tmp_path / "bundle")
    assert segment_and_list_processed(single_scan, output_directory, split=True) == "c"
    assert list(output_directory.glob("c/*_mask.nii.gz"))
    assert segment_and_list_processed(single_scan, output_directory) == "c"
    assert not list(output_directory.glob("c/*_mask.nii.gz"))
    assert segment_and_list_processed(single_scan, output_directory, bundle) == ""
    weights = torch.load(bundle / "models" / "model.pt")
    next(iter(weights.values())).mul_(1.01)
    torch.save(weights, bundle / "models" / "model.pt")
    assert segment_and_list_processed(single_scan, output_directory, bundle) == "c"
    config = bundle / "configs" / "inference.json"
    config.write_text(config.read_text().replace('"margin_mm": 9', '"margin_mm": 12'))
    assert segment_and_list_processed(single_scan, output_directory, bundle) == "c"


def test_rerun_after_sigkill_finishes_the_cohort(cohort):
    scans, output_directory = cohort
    code = """
import os, sys
from shared_ops.cli.main import run
from shared_ops.io import layout
write, calls = layout.write_report, iter(range(3))
layout.write_report = lambda *a: os.kill(os.getpid(), 9) if next(calls) else write(*a)
run()
"""
    killed = subprocess.run(
        [sys.executable, "-c", code, "abdomen", scans, "-o", output_directory], check=False
    )
    assert killed.returncode == -signal.SIGKILL
    assert len(list(output_directory.glob("[!.]*"))) == 1
    assert list(output_directory.glob(".*"))
    assert len(segment_and_list_processed(scans, output_directory)) == 2
    assert list_measured_scans(output_directory) == "abc"
    assert not list(output_directory.glob(".*"))


def test_full_disk_aborts_and_preserves_the_previous_result(cohort, monkeypatch, capsys):
    scans, output_directory = cohort
    segment(scans / "a.nii", output_directory)
    before = {file: file.read_bytes() for file in output_directory.glob("*/*")}

    def raise_disk_full(*arguments):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(ResultWriter, "_build_report", raise_disk_full)
    assert run_abdomen(scans, "-o", output_directory, "--split") == 1
    assert capsys.readouterr().err.count("cannot be written: No space left") == 1
    assert {file: file.read_bytes() for file in output_directory.glob("*/*")} == before


def test_edited_and_user_files_are_never_overwritten(cohort, small):
    scans, output_directory = cohort
    segment(scans, output_directory)
    user_files = [
        get_mask_path(output_directory, "a"),
        output_directory / "b" / "b_liver_mask.nii.gz",
        output_directory / "c" / "notes.txt",
    ]
    for file in user_files[1:]:
        file.write_text("user data")
    save_nifti(user_files[0], load_array(user_files[0]) * 0, small.grid.affine)
    content = [file.read_bytes() for file in user_files]
    assert segment_and_list_processed(scans, output_directory) == ""
    failures = segment(scans, output_directory, split=True).failures
    assert "not written by shiftseg" in failures.pop(scans / "b.nii")
    assert not failures
    save_nifti(scans / "a.nii", small.array + 1, small.grid.affine)
    assert (
        "a_seg.nii.gz was edited"
        in segment(scans / "a.nii", output_directory).failures[scans / "a.nii"]
    )
    assert [file.read_bytes() for file in user_files] == content
    assert get_mask_path(output_directory, "b").exists()


@pytest.mark.parametrize("name", ["index.html", "failures.csv"])
def test_user_files_with_cohort_file_names_are_not_overwritten(cohort, name):
    scans, output_directory = cohort
    output_directory.mkdir()
    (output_directory / name).write_text("user data")
    assert run_abdomen(scans, "-o", output_directory) == 2
    assert (output_directory / name).read_text() == "user data"


def test_failure_hides_the_stale_result_until_the_scan_is_fixed(cohort):
    scans, output_directory = cohort
    segment(scans, output_directory)
    content = (scans / "b.nii").read_bytes()
    (scans / "b.nii").write_bytes(content[:5000])
    assert run_abdomen(scans, "-o", output_directory) == 1
    assert run_abdomen(scans / "a.nii", "-o", output_directory) == 0
    (failure,) = load_csv(output_directory / "failures.csv")
    assert failure["source"] == str(scans / "b.nii")
    assert failure["cause"].startswith("truncated")
    assert list_measured_scans(output_directory) == "ac"
    (scans / "b.nii").write_bytes(content)
    assert run_abdomen(scans, "-o", output_directory) == 0
    assert list_measured_scans(output_directory) == "abc"
    assert not (output_directory / "failures.csv").exists()


def test_unexpected_exception_fails_only_one_scan(cohort, monkeypatch):
    predict = inference_engine.add_prediction
    monkeypatch.setattr(
        inference_engine,
        "add_prediction",
        lambda item, *arguments: 1 / 0 if item["name"] == "b" else predict(item, *arguments),
    )
    result = segment(*cohort)
    assert len(result.results) == 2
    assert "ZeroDivisionError" in result.failures[cohort[0] / "b.nii"]


def test_reading_and_writing_overlap_with_inference(cohort, monkeypatch):
    """The barrier opens only if three stages run concurrently, each on a different scan."""
    barrier = threading.Barrier(3, timeout=60)

    def add_barrier(owner, name, call_index):
        original = getattr(owner, name)
        calls = iter(range(3))

        def wait_and_call(*arguments):
            if next(calls) == call_index:
                barrier.wait()
            return original(*arguments)

        monkeypatch.setattr(owner, name, wait_and_call)

    add_barrier(ResultWriter, "write", 0)
    add_barrier(inference_engine, "add_prediction", 1)
    add_barrier(ReadScand, "__call__", 2)
    assert segment_and_list_processed(*cohort) == "abc"


def test_forcing_float32_invalidates_a_result(small, tmp_path, monkeypatch):
    segment(small.path, tmp_path)
    assert segment(small.path, tmp_path).kept
    monkeypatch.setattr(config_context, "is_float32_forced", lambda: True)
    assert not segment(small.path, tmp_path).kept


def test_concurrent_runs_with_equal_scan_names_both_finish(small, tmp_path, monkeypatch):
    first, second = (
        save_nifti(tmp_path / name / "ct.nii", small.array, small.grid.affine) for name in "ab"
    )
    predict = inference_engine.add_prediction

    def predict_after_other_run(*arguments):
        monkeypatch.setattr(inference_engine, "add_prediction", predict)
        segment(first, tmp_path / "out")
        return predict(*arguments)

    monkeypatch.setattr(inference_engine, "add_prediction", predict_after_other_run)
    assert segment(second, tmp_path / "out").results == {second: tmp_path / "out" / "b_ct"}
    assert list_measured_scans(tmp_path / "out") == "b_ctct"


@pytest.mark.parametrize(
    ("allocate", "expected"),
    [
        (lambda: torch.empty(2**60, dtype=torch.uint8), "out of memory (RAM)"),
        (Mock(side_effect=torch.OutOfMemoryError("CUDA out of memory.")), "out of GPU memory"),
    ],
)
@pytest.mark.parametrize("stage", ["add_prediction", "InferenceEngine.run"])
def test_allocation_failure_gives_one_error_line(
    small, tmp_path, monkeypatch, capsys, allocate, expected, stage
):
    monkeypatch.setattr(
        f"shared_ops.engines.inference_engine.{stage}", lambda *arguments: allocate()
    )
    assert run_abdomen(small.path, "-o", tmp_path) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert expected in line


@pytest.mark.parametrize("buffering", [[], ["-u"]])
def test_closed_pipe_prints_no_error(buffering):
    code = """
from shared_ops.cli import main
main.prepare_process = lambda needs_monai: None
main._execute_command = lambda arguments: print("result") or 0
main.run()
"""
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, *buffering, "-c", code, "demo"]
    process = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, check=False)
    os.close(writer)
    assert not process.stderr
    assert process.returncode in (0, 141)
