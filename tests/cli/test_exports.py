import shutil
import subprocess
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import pydicom
import pytest
import torch

from shared_ops.cli.main import main
from shared_ops.images.geometry import Grid, remove_shear
from shared_ops.images.resample import resample_volume
from shared_ops.io.reader import read_labels, read_volume
from shared_ops.phantom.dicom import write_series
from tests.helpers import get_mask_path, load_array, load_csv, load_json, run_abdomen

PATIENT = {"PatientName": "Ünïque^Näme", "PatientID": "ID770412X", "PatientBirthDate": "19310203"}


def resample_nearest(volume, grid):
    return resample_volume(torch.from_numpy(volume.array), volume.grid, grid, nearest=True).numpy()


@pytest.fixture(scope="module")
def export(phantom, tmp_path_factory):
    """A study with a localizer and both phases, all in one directory."""
    directory = tmp_path_factory.mktemp("export") / "DICOM" / "ST1"
    box = np.s_[50:145, 30:115, 26:62]
    scan = read_volume(phantom[0]).crop(box)
    labels = read_labels(phantom[1]).crop(box)
    tags = PATIENT | {"StudyInstanceUID": "1.2.3", "SeriesDescription": "Abd Ünïque ID770412X"}
    scout = {"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"], "SeriesNumber": 1}
    write_series(scan.array, scan.grid.crop(np.s_[0:95, 0:85, 0:1]), directory, **tags, **scout)
    enhanced = scan.array + 50 * (labels.array > 0) + 60 * (labels.array == 8)
    write_series(enhanced, scan.grid, directory, **tags, SeriesNumber=2)
    write_series(scan.array, scan.grid, directory, **tags, SeriesNumber=3)
    (directory.parent / "README.TXT").write_text("Open the viewer.")
    return directory.parent


def test_dry_run_lists_the_selection_and_accepts_the_edited_list(export, tmp_path):
    assert run_abdomen(export, "-o", tmp_path, "--dry-run", "--phase", "noncontrast") == 0
    rows = {row["series"]: row for row in load_csv(tmp_path / "scans.csv")}
    assert {number: row["use"] for number, row in rows.items()} == {
        "1": "no",
        "2": "no",
        "3": "yes",
    }
    assert rows["2"]["reason"].startswith("not noncontrast (aorta 1")
    assert not list(tmp_path.rglob("*.nii.gz"))

    edited = (tmp_path / "scans.csv").read_text().replace("yes,", "no,")
    edited = edited.replace(f"no,{rows['2']['path']}", f"yes,{rows['2']['path']}")
    (tmp_path / "scans.csv").write_text(edited)
    assert run_abdomen(export, "-o", tmp_path, "--dry-run", "--phase", "arterial") == 0
    assert (tmp_path / "scans.csv").read_text() == edited
    assert (tmp_path / "scans-2.csv").exists()
    assert run_abdomen(tmp_path / "scans.csv", "-o", tmp_path) == 0
    report = load_json(tmp_path / "ST1" / "report.json")
    assert report["source"] == rows["2"]["path"]
    assert report["structures"][7]["mean_intensity"] > 100


def test_only_the_dicom_seg_contains_patient_identifiers(export, tmp_path, capfd):
    archive = shutil.make_archive(tmp_path / "study", "zip", export)
    for option in ("--dry-run", "--dicom-seg"):
        assert run_abdomen(archive, "-o", tmp_path / "out", "--phase", "portal", option) == 0
    files = [file for file in (tmp_path / "out").rglob("*.*") if file.is_file()]
    texts = {file.name: file.read_bytes() for file in files} | {
        "": str(capfd.readouterr()).encode()
    }
    identifiers = [
        identifier.encode()
        for identifier in ("Näme", "Ünïque", "\\u00dcn", "ID770412X", "19310203")
    ]
    leaking_files = [
        name
        for name, text in texts.items()
        if any(identifier in text for identifier in identifiers)
    ]
    assert leaking_files == ["study_seg.dcm"]
    assert pydicom.dcmread(tmp_path / "out/study/study_seg.dcm").PatientName == "Ünïque^Näme"
    options = ("--phase", "portal", "--key-file", tmp_path / "key.csv")
    assert run_abdomen(archive, "-o", tmp_path / "out", *options) == 0
    (key,) = load_csv(tmp_path / "key.csv")
    assert (key["scan"], key["PatientID"], key["StudyInstanceUID"]) == (
        "study",
        "ID770412X",
        "1.2.3",
    )


def test_adapt_pairs_the_series_of_a_study(export, tmp_path):
    assert main(["adapt", "abdomen", str(export), "-o", str(tmp_path), "--dry-run"]) == 0
    (row,) = load_csv(tmp_path / "pairs.csv")
    assert "series-3-" in row["noncontrast"]
    assert "series-2-" in row["contrast"]
    options = ["-o", str(tmp_path / "b"), "--dry-run"]
    assert main(["adapt", "abdomen", str(tmp_path / "pairs.csv"), *options]) == 0
    assert load_csv(tmp_path / "b" / "pairs.csv") == [row | {"reason": "given"}]


def test_dcmqi_recovers_the_mask_from_the_dicom_seg(small, small_mask, tmp_path):
    # Left-handed, so that the files run against the order of the slices.
    files = write_series(small.array[::-1], small.grid.flip_first_axis(), tmp_path / "ct")
    assert run_abdomen(tmp_path / "ct", "-o", tmp_path / "out", "--dicom-seg") == 0
    mask = read_labels(get_mask_path(tmp_path / "out", "ct"))
    path = tmp_path / "out/ct/ct_seg.dcm"
    assert np.count_nonzero(resample_nearest(mask, small.grid) != small_mask.array) < 20

    reader = Path(sys.executable).with_name("segimage2itkimage")
    options = ["--inputDICOM", path, "--outputDirectory", tmp_path, "-t", "nii", "--mergeSegments"]
    subprocess.run([reader, *options], check=True, capture_output=True)
    (dcmqi_mask,) = map(read_labels, tmp_path.glob("*.nii.gz"))
    assert np.array_equal(resample_nearest(mask, dcmqi_mask.grid), dcmqi_mask.array)
    assert np.count_nonzero(dcmqi_mask.array) == np.count_nonzero(mask.array) > 1000

    seg = pydicom.dcmread(path)
    sources = list(map(pydicom.dcmread, files))
    kidney = seg.SegmentSequence[2].SegmentedPropertyTypeCodeSequence[0]
    side = kidney.SegmentedPropertyTypeModifierCodeSequence[0]
    assert (kidney.CodeValue, side.CodeMeaning) == ("64033007", "Left")
    positions = {source.SOPInstanceUID: source.ImagePositionPatient for source in sources}
    for frame in seg.PerFrameFunctionalGroupsSequence:
        uid = frame.DerivationImageSequence[0].SourceImageSequence[0].ReferencedSOPInstanceUID
        assert positions[uid] == frame.PlanePositionSequence[0].ImagePositionPatient


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_gantry_tilt_adds_upright_files_that_itk_opens(small, tmp_path):
    import itk

    shear = np.eye(4)
    shear[1, 2] = 0.25
    grid = Grid(small.grid.shape, small.grid.affine @ shear)
    write_series(resample_nearest(small, grid), grid, tmp_path / "ct")
    assert run_abdomen(tmp_path / "ct", "-o", tmp_path, "--dicom-seg") == 0
    mask = read_labels(get_mask_path(tmp_path, "ct"))
    assert mask.grid.matches(grid)
    paths = [tmp_path / "ct" / f"ct_upright{suffix}.nii.gz" for suffix in ("", "_seg")]
    image, labels = (itk.array_from_image(itk.imread(path)).T for path in paths)
    assert image.shape == labels.shape == remove_shear(grid).shape
    assert np.count_nonzero(labels) == pytest.approx(np.count_nonzero(mask.array), rel=0.01)
    assert 35 < np.median(image[labels == 6]) < 70
    # Results in the DICOM directory are not discovered as further scans.
    assert run_abdomen(tmp_path / "ct", "-o", tmp_path, "--dicom-seg") == 0
    assert len(load_csv(tmp_path / "volumes.csv")) == 13


def test_structure_subset_keeps_its_ids_and_gets_masks_maps_and_colours(
    small, small_mask, tmp_path
):
    options = ["--structures", "Liver, kidney", "--split", "--probabilities"]
    assert run_abdomen(small.path, "-o", tmp_path, *options) == 0
    labels = load_array(get_mask_path(tmp_path, "image0"))
    directory = tmp_path / "image0"
    assert np.array_equal(labels, small_mask.array * np.isin(small_mask.array, [2, 3, 6]))
    assert [row["label"] for row in load_csv(tmp_path / "volumes.csv")] == ["2", "3", "6"]
    assert np.array_equal(load_array(directory / "image0_liver_mask.nii.gz"), labels == 6)
    probability = nib.load(directory / "image0_liver_probability.nii.gz").get_fdata()
    assert probability.max() == pytest.approx(1)
    assert len(np.unique(probability)) > 50
    assert np.mean((probability > 0.5) != (labels == 6)) < 0.002
    assert "6 liver 224 138 60 255" in (directory / "slicer_colours.ctbl").read_text().splitlines()
    assert (
        '6 224 138 60 1 1 1 "liver"' in (directory / "itksnap_labels.txt").read_text().splitlines()
    )
    assert main(["score", str(tmp_path), str(get_mask_path(tmp_path, "image0"))]) == 0


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--structures", "lever"], "unknown structure lever"),
        (["--structures", "$exit()"], "must not start with $"),
        (["--phase", "late"], "unknown phase"),
        (["--orientation", "LRS"], "one each of"),
    ],
)
def test_invalid_option_fails_before_any_output(small, tmp_path, capsys, options, cause):
    assert run_abdomen(small.path, "-o", tmp_path / "out", *options) == 2
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_series_keeps_one_result_while_its_directory_changes(small, tmp_path):
    directory = tmp_path / "flat"
    output_directory = tmp_path / "out"
    files = write_series(small.array, small.grid, directory, PatientID="1")
    files[0].rename(tmp_path / "delayed.dcm")
    assert run_abdomen(directory, "-o", output_directory) == 0
    (tmp_path / "delayed.dcm").rename(files[0])
    write_series(small.array, small.grid, directory, PatientID="2", SeriesNumber=2)
    assert run_abdomen(directory, "-o", output_directory) == 0
    first, second = (load_json(path) for path in sorted(output_directory.glob("*/report.json")))
    assert first["scan"] == "flat"
    assert first["shape"] == list(small.grid.shape)

    files[9].unlink()
    assert run_abdomen(directory, "-o", output_directory) == 1
    assert run_abdomen(second["source"], "-o", output_directory) == 0
    assert [row["source"] for row in load_csv(output_directory / "failures.csv")] == [
        first["source"]
    ]
    assert {row["scan"] for row in load_csv(output_directory / "volumes.csv") if row["label"]} == {
        second["scan"]
    }


def test_dicom_seg_failure_still_writes_the_mask(small, tmp_path, capsys):
    for name, keyword in (("no_thickness", "SliceThickness"), ("no_frame", "FrameOfReferenceUID")):
        for file in write_series(small.array, small.grid, tmp_path / "in" / name):
            image = pydicom.dcmread(file)
            delattr(image, keyword)
            image.save_as(file)
    assert run_abdomen(tmp_path / "in", "-o", tmp_path, "--dicom-seg") == 0
    assert [file.name for file in tmp_path.glob("*/*.dcm")] == ["no_thickness_seg.dcm"]
    assert get_mask_path(tmp_path, "no_frame").exists()
    assert "no_frame: has no DICOM SEG" in capsys.readouterr().err
