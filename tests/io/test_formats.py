import json
import shutil
import subprocess
import sys

import nibabel as nib
import numpy as np
import pytest
import torch

from shared_ops.images.geometry import reorient_to_ras
from shared_ops.images.resample import resample_volume
from shared_ops.io.dicom.discovery import read_export
from shared_ops.io.reader import get_source_signature, read_volume
from shared_ops.utils.image_errors import ImageError
from tests.helpers import REAL_DATA, needs_real_data, save_nifti

FORMATS = REAL_DATA / "formats"
CASES = json.loads((FORMATS / "cases.json").read_bytes()) if FORMATS.is_dir() else {}
VOXELS = np.arange(6 * 7 * 8, dtype="<i2").reshape(6, 7, 8)
NRRD = "NRRD0004\ntype: short\ndimension: 3\nsizes: 6 7 8\nendian: little\nencoding: raw\n"
NRRD_SPACE = "space: left-posterior-superior\nspace directions: (1,0,0) (0,2,0) (0,0,3)\n"
META = "ObjectType = Image\nNDims = 3\nDimSize = 6 7 8\nElementType = MET_SHORT\n"
META_SPACE = "TransformMatrix = 1 0 0 0 1 0 0 0 1\nElementSpacing = 1 2 3\n"
HEADERS = {
    "a.nrrd": (NRRD + NRRD_SPACE + "\n", NRRD + "spacings: 1 2 3\n\n"),
    "a.MHA": tuple(
        META + space + "ElementDataFile = LOCAL\n"
        for space in (META_SPACE, "ElementSpacing = 1 2 3\n")
    ),
}


def write_raw_image(path, header):
    path.write_bytes(header.encode() + VOXELS.tobytes("F"))
    return path


@needs_real_data
@pytest.mark.parametrize("name", CASES)
def test_public_files_match_their_expected_volumes(name):
    case = CASES[name]
    if case["expect"] == "refuse":
        with pytest.raises(ImageError, match=name):
            read_volume(FORMATS / case["input"])
        return
    actual, expected = (read_volume(FORMATS / case[key]) for key in ("input", "expected"))
    assert reorient_to_ras(actual.grid).matches(reorient_to_ras(expected.grid))
    resampled = resample_volume(
        torch.from_numpy(actual.array), actual.grid, expected.grid, nearest=True
    )
    assert np.allclose(resampled, expected.array, atol=1e-3)


@pytest.mark.parametrize("name", HEADERS)
def test_itk_formats_are_lps_and_need_an_orientation(tmp_path, name):
    volume = read_volume(write_raw_image(tmp_path / name, HEADERS[name][0]))
    assert np.array_equal(volume.array, VOXELS)
    assert np.allclose(volume.grid.affine, np.diag([-1, -2, 3, 1]))
    with pytest.raises(ImageError, match=r"no orientation .* --orientation"):
        read_volume(write_raw_image(tmp_path / name, HEADERS[name][1]))
    assert np.allclose(read_volume(tmp_path / name, "RAS").grid.affine, np.diag([1, 2, 3, 1]))


@pytest.mark.parametrize("name", HEADERS)
def test_error_names_a_truncated_itk_file(tmp_path, name):
    path = write_raw_image(tmp_path / name, HEADERS[name][0])
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ImageError, match=f"{name}: truncated"):
        read_volume(path)


def test_signature_of_a_detached_header_includes_its_data_file(tmp_path):
    (tmp_path / "a.mhd").write_text(META + META_SPACE + "ElementDataFile = a.raw\n")
    write_raw_image(tmp_path / "a.raw", "")
    assert np.array_equal(read_volume(tmp_path / "a.mhd").array, VOXELS)
    previous_signature = get_source_signature(tmp_path / "a.mhd")
    write_raw_image(tmp_path / "a.raw", "  ")
    assert get_source_signature(tmp_path / "a.mhd") != previous_signature


@pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_DATA is enforced only on Linux")
def test_oversized_headers_are_rejected_under_a_memory_limit(tmp_path):
    header = nib.load(save_nifti(tmp_path / "a.nii", VOXELS)).header
    header.set_data_shape((3000, 3000, 3000))
    (tmp_path / "a.nii").write_bytes(header.binaryblock + bytes(1000))
    for name, (text, _) in HEADERS.items():
        write_raw_image(tmp_path / name, text.replace("6 7 8", "3000 3000 3000"))
    archive = tmp_path / "a.zip"
    shutil.make_archive(tmp_path / "a", "zip", tmp_path, "a.nii")
    content = bytearray(archive.read_bytes())
    size_offset = content.rindex(b"PK\1\2") + 24
    content[size_offset : size_offset + 4] = (2**32 - 2).to_bytes(4, "little")
    archive.write_bytes(content)
    code = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
from shared_ops.utils.image_errors import ImageError; from shared_ops.io.reader import read_volume
for path in sys.argv[1:]:
    try:
        read_volume(path)
    except ImageError as error:
        print(error)
"""
    command = [sys.executable, "-c", code, *tmp_path.iterdir()]
    stdout = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert stdout.count("past the limit") == 4


@needs_real_data
@pytest.mark.parametrize("name", ["dicom_jpeg_2000", "dicom_jpeg_lossless", "dicom_rle"])
def test_error_names_a_truncated_compressed_slice(tmp_path, name):
    shutil.copytree(FORMATS / name / "dicom", tmp_path / "s", copy_function=shutil.copyfile)
    file = sorted((tmp_path / "s").iterdir())[1]
    file.write_bytes(file.read_bytes()[:-2000])
    with pytest.raises(ImageError, match=file.name):
        read_volume(tmp_path / "s")


@needs_real_data
@pytest.mark.parametrize("damage", ["precision", "zeros"])
def test_a_corrupt_jpeg_raises_image_error(tmp_path, damage):
    source = FORMATS / "dicom_jpeg_lossless" / "dicom"
    file = min(shutil.copytree(source, tmp_path / "s", copy_function=shutil.copyfile).iterdir())
    content = bytearray(file.read_bytes())
    if damage == "precision":
        content[content.rindex(b"\xff\xc3") + 4] = 32
    else:
        content[-4000:-2000] = bytes(2000)
    file.write_bytes(content)
    with pytest.raises(ImageError, match=f"{file.name}: .*cannot be decoded"):
        read_volume(tmp_path / "s")


@pytest.mark.parametrize(
    ("name", "header", "spacing_mm"),
    [
        ("a.nrrd", NRRD + NRRD_SPACE + 'space units: "cm" "cm" "cm"\n\n', (10, 20, 30)),
        ("a.nrrd", NRRD + NRRD_SPACE + 'space units: "mm" "" "cm"\n\n', (1, 2, 30)),
        ("a.nrrd", NRRD + 'spacings: 500 600 3\nunits: "um" "microns" "mm"\n\n', (0.5, 0.6, 3)),
        (
            "a.mha",
            META + META_SPACE + "DistanceUnits = cm\nElementDataFile = LOCAL\n",
            (10, 20, 30),
        ),
    ],
)
def test_header_units_are_converted_to_millimetres(tmp_path, name, header, spacing_mm):
    volume = read_volume(write_raw_image(tmp_path / name, header), "LPS")
    np.testing.assert_allclose(volume.grid.spacing, spacing_mm)
    np.testing.assert_allclose(volume.header.get_zooms(), spacing_mm)


def test_an_unknown_unit_is_rejected(tmp_path):
    header = NRRD + NRRD_SPACE + 'space units: "mm" "mm" "ms"\n\n'
    with pytest.raises(ImageError, match="unit of length is 'ms'"):
        read_volume(write_raw_image(tmp_path / "a.nrrd", header))


@pytest.mark.parametrize(
    ("name", "image_class"),
    [
        ("a.img", nib.Nifti1Pair),
        ("a.hdr.gz", nib.Nifti2Pair),
        ("A.IMG", nib.Nifti1Pair),
        ("a.mgz", nib.MGHImage),
        ("a.mgh", nib.MGHImage),
    ],
)
def test_pairs_and_mgh_files_are_read_and_listed_once(tmp_path, name, image_class):
    affine = np.array([[0, -2.0, 0, 10], [1.5, 0, 0, -20], [0, 0, 3, 30], [0, 0, 0, 1]])
    image_class(VOXELS, affine).to_filename(tmp_path / name)
    volume = read_volume(tmp_path / name)
    np.testing.assert_array_equal(volume.array, VOXELS)
    np.testing.assert_allclose(volume.grid.affine, affine, atol=1e-4)
    export = read_export(tmp_path)
    assert (export.other_paths, export.errors) == ([volume.path], [])
    previous_signature = get_source_signature(volume.path)
    largest_file = max(tmp_path.iterdir(), key=lambda path: path.stat().st_size)
    largest_file.write_bytes(largest_file.read_bytes()[:-100])
    assert get_source_signature(volume.path) != previous_signature
    with pytest.raises(ImageError, match="truncated"):
        read_volume(volume.path)


def test_analyze_and_unoriented_mgh_files_need_an_orientation(tmp_path):
    affine = np.diag([1.0, 2, 3, 1])
    nib.save(nib.AnalyzeImage(VOXELS, affine), tmp_path / "a.hdr")
    content = bytearray(nib.MGHImage(VOXELS, affine).to_bytes())
    content[28:30] = bytes(2)
    (tmp_path / "a.mgh").write_bytes(content)
    for path in (tmp_path / "a.hdr", tmp_path / "a.mgh"):
        with pytest.raises(ImageError, match="no orientation"):
            read_volume(path)
        volume = read_volume(path, "RAS")
        np.testing.assert_array_equal(volume.array, VOXELS)
        np.testing.assert_allclose(volume.grid.affine, affine)


def test_unreadable_formats_and_incomplete_pairs_are_reported(tmp_path):
    for name in ("a.mnc", "b.PAR", "c.img", "notes.txt"):
        (tmp_path / name).write_text("content")
    reported = [error.path.name for error in read_export(tmp_path).errors]
    assert reported == ["a.mnc", "b.PAR", "c.img"]
    nib.save(nib.Nifti1Pair(VOXELS, np.eye(4)), tmp_path / "d.hdr")
    (tmp_path / "d.img").unlink()
    with pytest.raises(ImageError, match=r"\.img file .* is missing"):
        read_volume(tmp_path / "d.hdr")
