from io import BytesIO

import highdicom
import nibabel as nib
import numpy as np
import pytest
import requests
from pydicom.uid import generate_uid

from shared_ops.images.geometry import Grid
from shared_ops.io.reader import read_labels
from shared_ops.phantom.dicom import write_series
from shared_ops.workflows.segment import segment
from tests.ecosystem.orthanc import needs_orthanc, run_orthanc
from tests.ecosystem.pages import find_free_port, read_code_blocks, run_server
from tests.ecosystem.slicer_client import SlicerClient
from tests.helpers import ROOT, get_mask_path

pytestmark = needs_orthanc


@pytest.fixture(scope="module")
def orthanc(tmp_path_factory):
    directory = tmp_path_factory.mktemp("orthanc")
    with run_orthanc(directory) as url:
        yield SlicerClient(url, directory)


@pytest.fixture(scope="module")
def client(orthanc, tmp_path_factory):
    directory = tmp_path_factory.mktemp("dicomweb")
    port = find_free_port()
    replacements = {"make": f"make -C '{ROOT}'", "http://localhost:8042": orthanc.url}
    replacements["/dicom-web"] = f"/dicom-web OPTIONS='--port {port} --home {directory}/label'"
    url = f"http://127.0.0.1:{port}"
    with run_server(
        read_code_blocks("monai-label.md", **replacements)[2], directory, f"{url}/info/"
    ):
        yield SlicerClient(url, directory)


def write_study(scan, directory, shear=0):
    """Write `scan` in a scanner's axis order. Returns the series' UID and its files."""
    image = nib.Nifti1Image(scan.array, scan.grid.affine).as_reoriented([[0, -1], [1, -1], [2, 1]])
    affine = image.affine.copy()
    affine[1, 2] = shear * affine[2, 2]
    uid = generate_uid()
    grid = Grid(image.shape, affine)
    tags = {"SeriesInstanceUID": uid, "PatientID": "phantom"}
    return uid, write_series(np.asarray(image.dataobj), grid, directory, **tags)


def upload_files(orthanc, paths):
    for path in paths:
        orthanc.send("POST", "/instances", data=path.read_bytes())


@pytest.mark.parametrize("shear", [0, 0.2], ids=["upright", "gantry tilt"])
def test_mask_of_a_series_is_the_commands(client, orthanc, small, tmp_path, shear):
    uid, paths = write_study(small, tmp_path / "ct", shear)
    upload_files(orthanc, reversed(paths))
    (result_directory,) = segment(tmp_path / "ct", tmp_path / "out").results.values()
    expected = read_labels(get_mask_path(tmp_path / "out", result_directory.name))
    client.open_scan(uid)
    mask, _ = client.run_inference("contrastmix_refine")
    assert client.segments["liver"].any()
    assert np.array_equal(mask.array, expected.array)
    assert mask.grid.matches(expected.grid)
    assert client.scan.grid.matches(expected.grid)


def test_incomplete_series_is_refused_until_its_slices_arrive(client, orthanc, small, tmp_path):
    uid, paths = write_study(small, tmp_path)
    upload_files(orthanc, paths[:10])
    client.open_scan(uid)
    upload_files(orthanc, paths[11:])
    with pytest.raises(requests.HTTPError, match=r"422.*a slice is missing"):
        client.open_scan(uid)
    upload_files(orthanc, paths[10:11])
    client.open_scan(uid)
    assert client.scan.grid.shape == small.grid.shape


def test_submitted_mask_is_stored_as_dicom_seg_and_trains(client, orthanc, small, tmp_path):
    uid, paths = write_study(small, tmp_path)
    upload_files(orthanc, paths)
    assert client.send("POST", "/activelearning/random", json={}).json()["path"].endswith(".nii.gz")
    client.open_scan(uid)
    client.run_inference("contrastmix_refine")
    # An absent label must not shift the names of the later ones.
    client.segments["spleen"] = np.zeros_like(client.segments["spleen"])
    client.submit_label()

    query = {"Level": "Instance", "Query": {"Modality": "SEG"}}
    (instance_id,) = orthanc.send("POST", "/tools/find", json=query).json()
    content = orthanc.send("GET", f"/instances/{instance_id}/file").content
    seg = highdicom.seg.segread(BytesIO(content))
    source_uids = [highdicom.imread(path).SOPInstanceUID for path in paths]
    masks = seg.get_pixels_by_source_instance(source_uids, assert_missing_frames_are_empty=True).T
    names = [description.SegmentLabel for description in seg.SegmentSequence]
    assert names == [name for name, mask in client.segments.items() if mask.any()]
    for name, mask in zip(names, masks, strict=True):
        assert np.array_equal(mask, client.segments[name])
    result = client.send("POST", "/train/contrastmix_refine?run_sync=true", json={"steps": 1})
    assert result.json()["unused"] == {}
