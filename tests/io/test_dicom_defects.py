import shutil
from pathlib import Path

import numpy as np
import pydicom
import pytest
from pydicom.uid import generate_uid

from shared_ops.images.geometry import make_ras_grid
from shared_ops.images.padding import PADDING_HU
from shared_ops.io.dicom.discovery import read_export
from shared_ops.io.reader import read_volume
from shared_ops.phantom.dicom import write_series
from shared_ops.utils.image_errors import ImageError

PYDICOM_FILES = Path(pydicom.__file__).parent / "data" / "test_files"
# Linear along the slice axis, so that linear interpolation is exact.
VOXELS = np.random.default_rng(0).integers(-500, 500, (6, 7, 1)) + 2 * np.arange(21)
GRID = make_ras_grid(VOXELS.shape, (0.7, 0.9, 2))
UIDS = {"StudyInstanceUID": "1.2.3", "SeriesInstanceUID": "1.2.3.4"}


def edit_file(path, **attributes):
    """Set attributes; None deletes one."""
    dataset = pydicom.dcmread(path)
    for keyword, value in attributes.items():
        if value is None:
            delattr(dataset, keyword)
        else:
            setattr(dataset, keyword, value)
    dataset.save_as(path, enforce_file_format=True)


def add_second_acquisition(directory, voxels, indices, **tags):
    files = write_series(voxels, GRID, directory / ".second", **UIDS, **tags)
    for index in indices:
        files[index].rename(directory / f"second{index}")


def assert_restored(volume, warning):
    np.testing.assert_array_equal(volume.array, VOXELS)
    assert volume.grid.matches(GRID)
    assert [warning in text for text in volume.warnings] == [True]
    assert volume.review_reasons == ()


@pytest.mark.parametrize(("copy_count", "has_new_uid"), [(1, False), (21, False), (21, True)])
def test_identical_copies_are_ignored(tmp_path, copy_count, has_new_uid):
    for file in write_series(VOXELS, GRID, tmp_path)[:copy_count]:
        copy = shutil.copy(file, f"{file} (1)")
        if has_new_uid:
            edit_file(copy, SOPInstanceUID=generate_uid())
    assert_restored(read_volume(tmp_path), f"{copy_count} duplicate")


@pytest.mark.parametrize("overlap_count", [1, 3])
def test_overlapping_acquisitions_use_the_first_image(tmp_path, overlap_count):
    for file in write_series(VOXELS, GRID, tmp_path, AcquisitionNumber=9, **UIDS)[12:]:
        file.unlink()
    second = VOXELS + 3 * (np.arange(21) < 12)
    add_second_acquisition(tmp_path, second, range(12 - overlap_count, 21), AcquisitionNumber=10)
    assert_restored(read_volume(tmp_path), f"{overlap_count} repeated")


def test_a_repeat_of_other_anatomy_needs_review(tmp_path):
    write_series(VOXELS, GRID, tmp_path, **UIDS)
    add_second_acquisition(tmp_path, VOXELS[::-1], [5])
    (reason,) = read_volume(tmp_path).review_reasons
    assert "slice index 5" in reason


def test_two_indistinguishable_scans_are_rejected(tmp_path):
    write_series(VOXELS, GRID, tmp_path, **UIDS)
    add_second_acquisition(tmp_path, VOXELS + 30, range(21))
    with pytest.raises(ImageError, match="21 slices are repeated"):
        read_volume(tmp_path)


@pytest.mark.parametrize("removed", [range(1, 10, 2), range(11, 20, 2), range(5, 14, 2)])
def test_a_changing_slice_step_is_resampled(tmp_path, removed):
    files = write_series(VOXELS, GRID, tmp_path)
    for index in removed:
        files[index].unlink()
    volume = read_volume(tmp_path)
    assert_restored(volume, "2 to 4 mm are resampled to 2 mm")


@pytest.mark.parametrize("removed", [[10], [9, 10, 11], [9, 11], [1], [1, 3, 5, 7, 15]])
def test_missing_slices_are_not_interpolated(tmp_path, removed):
    files = write_series(VOXELS, GRID, tmp_path)
    for index in removed:
        files[index].unlink()
    with pytest.raises(ImageError, match="a slice is missing"):
        read_volume(tmp_path)


@pytest.mark.parametrize("modality", ["CT", "MR"])
@pytest.mark.parametrize("indices", [[0], [8, 9, 10], range(1, 21)])
def test_a_missing_rescale_is_inferred_from_the_other_slices(tmp_path, modality, indices):
    files = write_series(VOXELS, GRID, tmp_path, Modality=modality)
    for index in indices:
        edit_file(files[index], RescaleSlope=None, RescaleIntercept=None)
    assert_restored(read_volume(tmp_path), "lack RescaleIntercept")


@pytest.mark.parametrize(("intercept", "cause"), [(None, "does not fit"), (0, "varies")])
def test_an_ambiguous_rescale_is_rejected(tmp_path, intercept, cause):
    files = write_series(VOXELS, GRID, tmp_path)
    pixels = VOXELS[..., 4].T.astype("<i2").tobytes()
    edit_file(files[4], RescaleIntercept=intercept, PixelData=pixels)
    edit_file(files[9], RescaleIntercept=None)
    with pytest.raises(ImageError, match=f"lack RescaleIntercept.*{cause}"):
        read_volume(tmp_path)


def test_a_wrong_rescale_needs_review(tmp_path):
    edit_file(write_series(VOXELS, GRID, tmp_path)[4], RescaleIntercept=0)
    (reason,) = read_volume(tmp_path).review_reasons
    assert "slice index 4" in reason


@pytest.mark.parametrize("layout", ["flat", "numbered", "directory per file"])
@pytest.mark.parametrize("keywords", [["SeriesInstanceUID"], ["StudyInstanceUID"], list(UIDS)])
def test_slices_with_distinct_uids_are_merged(tmp_path, keywords, layout):
    for index, file in enumerate(write_series(VOXELS, GRID, tmp_path)):
        number = index if layout == "numbered" else 1
        edit_file(file, SeriesNumber=number, **{keyword: generate_uid() for keyword in keywords})
        if layout == "directory per file":
            (tmp_path / str(index)).mkdir()
            file.rename(tmp_path / str(index) / "image")
    assert_restored(read_volume(tmp_path), " and ".join(keywords))


def test_consecutive_sections_with_distinct_uids_are_merged(tmp_path):
    for index, file in enumerate(write_series(VOXELS, GRID, tmp_path)):
        edit_file(file, SeriesInstanceUID=f"1.2.{index // 8}")
    assert_restored(read_volume(tmp_path), "SeriesInstanceUID")


def test_patients_with_uids_per_slice_stay_separate(tmp_path):
    for number in (1, 2):
        for file in write_series(VOXELS + number, GRID, tmp_path, PatientID=str(number)):
            edit_file(file, **{keyword: generate_uid() for keyword in UIDS})
            file.rename(tmp_path / f"{number}_{file.name}")
    offsets = [
        np.unique(read_volume(series).array - VOXELS) for series in read_export(tmp_path).series
    ]
    assert sorted(offset.item() for offset in offsets) == [1, 2]


def test_an_unknown_sop_class_is_classified_by_its_attributes(tmp_path):
    files = write_series(VOXELS, GRID, tmp_path, SOPClassUID="2.25.77")
    edit_file(shutil.copy(files[0], tmp_path / "raw"), Rows=None, Columns=None, PixelData=None)
    np.testing.assert_array_equal(read_volume(tmp_path).array, VOXELS)


@pytest.mark.parametrize(("modality", "expected"), [("CT", PADDING_HU), ("MR", 0)])
def test_declared_padding_is_replaced_only_at_the_border(tmp_path, modality, expected):
    voxels = VOXELS.copy()
    voxels[0] = 2000
    voxels[1] = 2005
    voxels[3, 3] = 2000
    for file in write_series(voxels, GRID, tmp_path, Modality=modality):
        dataset = pydicom.dcmread(file)
        dataset.add_new("PixelPaddingValue", "SS", 3024)
        dataset.add_new("PixelPaddingRangeLimit", "SS", 3030)
        dataset.save_as(file)
    voxels[:2] = expected
    np.testing.assert_array_equal(read_volume(tmp_path).array, voxels)


@pytest.mark.parametrize(
    ("first", "second", "kinds"),
    [
        ({"ComplexImageComponent": "MAGNITUDE"}, {"ComplexImageComponent": "PHASE"}, "phase"),
        ({"ImageType": ["DERIVED", "W"]}, {"ImageType": ["DERIVED", "F"]}, "fat"),
        ({"SeriesDescription": "t1_INV1"}, {"SeriesDescription": "t1_UNI_Images"}, "uni"),
        ({"InversionTime": 700}, {"InversionTime": 2500, "ImageType": ["M"]}, "magnitude"),
    ],
)
def test_mr_images_of_different_kinds_are_separate_series(tmp_path, first, second, kinds):
    write_series(VOXELS, GRID, tmp_path, Modality="MR", **UIDS, **first)
    add_second_acquisition(tmp_path, VOXELS + 1, range(21), Modality="MR", **second)
    all_series = read_export(tmp_path).series
    assert len({series.key for series in all_series}) == 2
    (series,) = (series for series in all_series if series.metadata.image_kinds == {kinds})
    np.testing.assert_array_equal(read_volume(series.path).array, VOXELS + 1)


def test_repr_omits_patient_tokens(tmp_path):
    write_series(VOXELS, GRID, tmp_path, PatientName="Doe^Jane", PatientID="AB-47")
    (series,) = read_export(tmp_path).series
    assert series.metadata.patient_tokens == {"doe", "jane", "ab-47"}
    assert "jane" not in repr(series.metadata)


def test_12_bit_jpeg_is_decoded(tmp_path):
    source = pydicom.dcmread(PYDICOM_FILES / "JPGExtended.dcm")
    grid = make_ras_grid((source.Columns, source.Rows, 2), (1, 1, 1))
    for file in write_series(np.zeros(grid.shape), grid, tmp_path, RescaleIntercept=0):
        dataset = pydicom.dcmread(file)
        dataset.update(source.group_dataset(0x7FE0))
        dataset.update({"BitsStored": 12, "HighBit": 11, "PixelRepresentation": 0})
        dataset.file_meta.TransferSyntaxUID = source.file_meta.TransferSyntaxUID
        dataset.save_as(file)
    image = read_volume(tmp_path).array[..., 1].T
    assert (image[420, 140], image[230, 120], image.max()) == (244, 95, 264)
