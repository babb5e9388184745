import subprocess
import sys
from pathlib import Path

import numpy as np
import pydicom
import pytest
from highdicom import PixelMeasuresSequence, PlaneOrientationSequence, PlanePositionSequence
from nibabel.affines import apply_affine

from shared_ops.images.geometry import Grid
from shared_ops.io.dicom.segment_codes import HIPPOCAMPUS
from shared_ops.io.reader import read_labels, read_volume
from shared_ops.outputs.mask_exports import write_mask_exports
from shared_ops.phantom.dicom import write_series

SHAPE = (20, 24, 9)


def build_labels():
    labels = np.zeros(SHAPE, np.uint8)
    labels[3:9, :, 1:4] = 1
    # Empty slices lie between the two parts, so a reader needs the step.
    labels[10:14, 5:9, 6:8] = 1
    return labels


def write_scan(directory, tilt=0, **tags):
    affine = np.diag([0.8, 1.1, 4, 1])
    affine[1, 2] = tilt
    write_series(np.zeros(SHAPE, np.int16), Grid(SHAPE, affine), directory / "ct", **tags)
    return read_volume(directory / "ct")


def export_seg(scan, directory, name="liver", codes=None):
    labels = build_labels()
    assert not write_mask_exports(
        scan, "a", labels, {1: name}, codes or {}, ["a_seg.dcm"], directory
    )
    return directory / "a_seg.dcm"


def read_with_dcmqi(path):
    reader = Path(sys.executable).with_name("segimage2itkimage")
    options = ["--inputDICOM", path, "--outputDirectory", path.parent, "-t", "nii"]
    subprocess.run([reader, *options], check=True, capture_output=True)
    return read_labels(path.parent / "1.nii.gz")


def compute_centroid(labels, grid):
    return apply_affine(grid.affine, np.argwhere(labels).mean(0))


@pytest.mark.parametrize(
    ("tilt", "tags"),
    [
        (0, {"SpacingBetweenSlices": 5}),
        (0, {"SpacingBetweenSlices": -4}),
        (0, {"SpacingBetweenSlices": None, "SliceThickness": None}),
        (0, {"SliceThickness": 7}),
        (1.3, {}),
        (-1.3, {"SpacingBetweenSlices": 4.2}),
    ],
)
def test_dcmqi_reads_the_true_volume_and_position(tmp_path, tilt, tags):
    scan = write_scan(tmp_path, tilt, **tags)
    actual = read_with_dcmqi(export_seg(scan, tmp_path))
    expected = build_labels()
    actual_ml = np.count_nonzero(actual.array) * actual.grid.voxel_ml
    assert actual_ml == pytest.approx(np.count_nonzero(expected) * scan.grid.voxel_ml, rel=1e-4)
    assert compute_centroid(actual.array, actual.grid) == pytest.approx(
        compute_centroid(expected, scan.grid), abs=0.3 if tilt else 0.001
    )


def test_an_enhanced_file_with_a_wrong_spacing_gives_the_true_volume(tmp_path):
    images = list(map(pydicom.dcmread, sorted(write_scan(tmp_path).path.iterdir())))
    enhanced = images[0]
    shared_groups = pydicom.Dataset()
    shared_groups.PixelMeasuresSequence = PixelMeasuresSequence(enhanced.PixelSpacing, 5, 5)
    shared_groups.PlaneOrientationSequence = PlaneOrientationSequence(
        "PATIENT", enhanced.ImageOrientationPatient
    )
    enhanced.SharedFunctionalGroupsSequence = [shared_groups]
    enhanced.PerFrameFunctionalGroupsSequence = [pydicom.Dataset() for _ in images]
    for groups, image in zip(enhanced.PerFrameFunctionalGroupsSequence, images, strict=True):
        groups.PlanePositionSequence = PlanePositionSequence("PATIENT", image.ImagePositionPatient)
    for keyword in ("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing"):
        delattr(enhanced, keyword)
    enhanced.SOPClassUID = pydicom.uid.EnhancedCTImageStorage
    enhanced.set_pixel_data(np.zeros(SHAPE[::-1], np.int16), "MONOCHROME2", 16)
    (tmp_path / "enhanced").mkdir()
    enhanced.save_as(tmp_path / "enhanced" / "image", enforce_file_format=True)
    actual = read_with_dcmqi(export_seg(read_volume(tmp_path / "enhanced"), tmp_path))
    assert actual.grid.spacing == pytest.approx([0.8, 1.1, 4])
    assert np.count_nonzero(actual.array) == np.count_nonzero(build_labels())


def test_uneven_steps_give_a_seg_on_the_grid_of_the_mask(tmp_path):
    for index, path in enumerate(sorted(write_scan(tmp_path).path.iterdir())):
        image = pydicom.dcmread(path)
        image.ImagePositionPatient[2] = [0, 4, 8, 12, 16, 18, 20, 22, 24][index]
        image.save_as(path)
    scan = read_volume(tmp_path / "ct")
    labels = np.ones(scan.grid.shape, np.uint8)
    assert not write_mask_exports(scan, "a", labels, {1: "liver"}, {}, ["a_seg.dcm"], tmp_path)
    actual = read_with_dcmqi(tmp_path / "a_seg.dcm")
    assert actual.grid.matches(scan.grid)
    assert actual.array.all()


@pytest.mark.parametrize(
    ("character_set", "text"),
    [
        ("ISO_IR 100", "Röntgen"),
        ("ISO_IR 144", "Печень"),
        (["", "ISO 2022 IR 87"], "山田"),
        ("GB18030", "肝脏"),
    ],
)
def test_copied_text_keeps_its_characters(tmp_path, character_set, text):
    procedure = pydicom.Dataset()
    procedure.CodeMeaning = text
    procedure.EquivalentCodeSequence = [pydicom.Dataset()]
    procedure.EquivalentCodeSequence[0].CodeMeaning = text
    tags = dict.fromkeys(["PatientName", "StudyDescription", "NameOfPhysiciansReadingStudy"], text)
    scan = write_scan(
        tmp_path, SpecificCharacterSet=character_set, ProcedureCodeSequence=[procedure], **tags
    )
    seg = pydicom.dcmread(export_seg(scan, tmp_path, "żyła"))
    assert {keyword: str(seg.get(keyword)) for keyword in tags} == tags
    assert seg.ProcedureCodeSequence[0].CodeMeaning == text
    assert seg.ProcedureCodeSequence[0].EquivalentCodeSequence[0].CodeMeaning == text
    assert seg.SegmentSequence[0].SegmentLabel == "żyła"


@pytest.mark.parametrize(
    ("name", "codes", "expected"),
    [
        ("anterior", {}, ["Tissue"]),
        ("left_anterior", {"anterior": HIPPOCAMPUS}, ["Hippocampus", "Left"]),
        ("kidney_right", {}, ["Kidney", "Right"]),
        ("liver", {"liver": ["1", "Declared"]}, ["Declared"]),
    ],
)
def test_a_segment_has_its_declared_or_anatomical_code(tmp_path, name, codes, expected):
    seg = pydicom.dcmread(export_seg(write_scan(tmp_path), tmp_path, name, codes))
    (code,) = seg.SegmentSequence[0].SegmentedPropertyTypeCodeSequence
    modifiers = code.get("SegmentedPropertyTypeModifierCodeSequence", [])
    assert [item.CodeMeaning for item in (code, *modifiers)] == expected
