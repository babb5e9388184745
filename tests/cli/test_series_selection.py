from pathlib import Path

import numpy as np
import pytest

from shared_ops.engines import inference_engine
from shared_ops.images.geometry import Grid
from shared_ops.phantom.dicom import write_series
from shared_ops.utils.image_errors import ImageError
from shared_ops.workflows.segment import segment
from tests.helpers import load_csv, load_json, run_abdomen


@pytest.fixture
def write_study(small, small_mask, tmp_path):
    """Write a series SE<number> for each enhancement of the aorta, in HU."""

    def write_series_per_phase(name, *enhancements_hu):
        for number, hu in enumerate(enhancements_hu, start=1):
            array = small.array + hu * (small_mask.array == 8) + hu // 3 * (small_mask.array > 0)
            tags = {"StudyInstanceUID": f"1.2.{ord(name)}", "SeriesNumber": number}
            write_series(array, small.grid, tmp_path / "in" / name / f"SE{number}", **tags)
        return tmp_path / "in" / name

    return write_series_per_phase


def read_column(output_directory, column):
    return {row["scan"]: row[column] for row in load_csv(output_directory / "volumes.csv")}


def test_noncontrast_is_the_default_and_mixed_phases_give_a_warning(write_study, tmp_path, capsys):
    write_study("a", 110, 0)
    write_study("b", 110)
    output_directory = tmp_path / "out"
    assert run_abdomen(tmp_path / "in", "-o", output_directory) == 0
    assert read_column(output_directory, "phase") == {"SE2": "noncontrast", "b_SE1": "portal"}
    assert "1 noncontrast, but 1 portal (b_SE1)" in capsys.readouterr().err

    for _ in range(2):
        assert run_abdomen(tmp_path / "in", "-o", output_directory, "--phase", "noncontrast") == 0
        assert read_column(output_directory, "status")["b_SE1"] == "skipped"
        assert not capsys.readouterr().err
    assert not (output_directory / "failures.csv").exists()
    assert len(segment(tmp_path / "in", output_directory).kept) == 2
    assert "skipped" not in read_column(output_directory, "status").values()


def test_single_skipped_scan_gets_a_row(small, tmp_path):
    assert run_abdomen(small.path, "-o", tmp_path, "--phase", "arterial") == 0
    (row,) = load_csv(tmp_path / "volumes.csv")
    assert (row["scan"], row["status"]) == ("image0", "skipped")
    assert row["cause"].startswith("not arterial")


def test_longer_series_without_abdomen_is_not_selected(write_study, small, tmp_path):
    study = write_study("a", 110)
    array = np.repeat(small.array[:, :, :1], 50, axis=2) // 8 - 100
    grid = Grid(array.shape, small.grid.affine)
    write_series(array, grid, study / "SE2", StudyInstanceUID="1.2.97", SeriesNumber=2)
    _, selections = segment.plan([study], tmp_path / "out", dicom_seg=True)
    assert [Path(selection.source).name for selection in selections if selection.used] == ["SE1"]


def test_next_series_is_tried_after_a_rejection(write_study, tmp_path, monkeypatch):
    study = write_study("a", 0, 0)
    output_directory = tmp_path / "out"
    refused_names = {"SE1", "SE2"}
    predict = inference_engine.add_prediction

    def predict_or_refuse(item, *arguments):
        if item["scan"].path.name in refused_names:
            raise ImageError(item["scan"].path, "implausible")
        return predict(item, *arguments)

    monkeypatch.setattr(inference_engine, "add_prediction", predict_or_refuse)
    (cause,) = segment(study, output_directory).failures.values()
    assert "series 1: implausible; series 2: implausible" in cause
    refused_names.remove("SE2")
    result = segment(study, output_directory, key_file=tmp_path / "key.csv")
    assert result.results == {study / "SE2": output_directory / "SE2"}
    assert not result.failures
    assert (
        "series 1 of its study was refused"
        in load_json(output_directory / "SE2/report.json")["flags"][0]
    )
    assert load_csv(tmp_path / "key.csv")[-1]["source"] == str(study / "SE2")
    assert segment(study, output_directory).kept == {study / "SE2"}
