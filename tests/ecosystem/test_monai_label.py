import json
import shutil
from urllib.request import Request, urlopen

import nibabel as nib
import numpy as np
import pytest
import requests
from scipy import ndimage

from shared_ops.bundling import Bundle
from shared_ops.bundling.export import rewrite_bundle
from shared_ops.bundling.shipped import ABDOMEN, COARSE
from shared_ops.io.layout import read_report
from shared_ops.io.reader import read_labels
from shared_ops.metrics.overlap import compute_binary_dice
from shared_ops.workflows.segment import segment
from tests.ecosystem.pages import find_free_port, read_code_blocks, run_script, run_server
from tests.ecosystem.slicer_client import SlicerClient
from tests.helpers import (
    CT_NAMES,
    HEAD_FIRST,
    MRI_NAMES,
    ROOT,
    get_mask_path,
    load_array,
    save_nifti,
)
from tests.toy_mri import generate_head

SPARSE_IDS = [7, 20, 40, *range(50, 60)]
HEAD_NAMES = ["left_anterior", "left_posterior", "right_anterior", "right_posterior"]


@pytest.fixture(scope="module")
def directory(tmp_path_factory, small, crops):
    """Its `studies` hold a CT and a crop that are not in RAS order, and a head."""
    directory = tmp_path_factory.mktemp("label")
    image, _, affine = generate_head(skull=True)
    save_nifti(directory / "studies" / "head.nii.gz", image, affine)
    for name, path in (("ct", small.path), ("t1", crops / "images" / "s7.nii")):
        nib.save(nib.load(path).as_reoriented(HEAD_FIRST), directory / f"studies/{name}.nii.gz")
    return directory


@pytest.fixture(scope="module")
def server(directory, toy_unet):
    """The URL of the server that all tests share, and the page's further commands."""
    metadata = {"name": "sparse_ids"}
    rewrite_bundle(Bundle(COARSE), directory / "sparse", {"label_ids": SPARSE_IDS}, metadata)
    port = find_free_port()
    options = f"--home {directory}/label --bundle {toy_unet} --bundle {directory}/sparse"
    replacements = {"make": f"make -C '{ROOT}'", "=studies": f"={directory}/studies", "8000": port}
    start, infer, _, train = read_code_blocks(
        "monai-label.md", **replacements, **{"--home label": options}
    )
    with run_server(start, directory, f"http://127.0.0.1:{port}/info/"):
        yield {"url": f"http://127.0.0.1:{port}", "infer": infer, "train": train}


@pytest.fixture
def client(server, directory, tmp_path):
    """The labels that a test submits and the versions that it trains are removed afterwards."""
    client = SlicerClient(server["url"], tmp_path)
    yield client
    for path in directory.glob("studies/labels/final/*"):
        query = {"id": path.name.split(".")[0], "tag": "final"}
        client.send("DELETE", "/datastore/label", params=query)
    shutil.rmtree(directory / "label" / "model", ignore_errors=True)


def run_command(directory, image_id, bundle, output_directory):
    """Return the mask and the report of `shiftseg segment`."""
    segment(directory / "studies" / f"{image_id}.nii.gz", output_directory, bundle)
    mask = read_labels(get_mask_path(output_directory, image_id))
    return mask, read_report(output_directory / image_id)


def test_info_lists_the_models_and_only_structures_as_labels(client):
    info = client.get_info()
    assert set(info["models"]) == {*CT_NAMES, *MRI_NAMES, "sparse_ids"}
    assert next(iter(info["models"])) == "contrastmix_refine"
    assert info["models"]["contrastmix_refine"]["labels"]["liver"] == 6
    assert info["models"]["unet_retrain"]["labels"]["posterior"] == 2
    organ_names = list(Bundle(ABDOMEN).names.values())
    assert info["labels"] == [*organ_names, "anterior", "posterior", *HEAD_NAMES]


def test_documented_requests_return_the_commands_mask(server, directory, tmp_path):
    assert '"scores":{"original":' in run_script(server["infer"], tmp_path)
    expected, _ = run_command(directory, "ct", ABDOMEN, tmp_path / "out")
    mask = read_labels(tmp_path / "ct_seg.nii.gz")
    assert np.array_equal(mask.array, expected.array)
    assert mask.grid.matches(expected.grid)


def test_generator_returns_a_translated_image(client, directory, tmp_path):
    form = {"params": json.dumps({"into": "contrast"})}
    response = client.send("POST", "/infer/cddgan_disentangle?image=t1&output=image", data=form)
    (tmp_path / "translated.nii.gz").write_bytes(response.content)
    original = load_array(directory / "studies" / "t1.nii.gz").ravel()
    assert (
        0.8
        < np.corrcoef(load_array(tmp_path / "translated.nii.gz").ravel(), original)[0, 1]
        < 0.9999
    )


def test_other_origins_and_unsuitable_scans_are_refused(client):
    for header in ({"Origin": "https://example.org"}, {"Host": "example.org"}):
        with pytest.raises(OSError, match="403"):
            urlopen(Request(f"{client.url}/info/", headers=header))
    with pytest.raises(requests.HTTPError, match=r"422.*not in Hounsfield units"):
        client.send("POST", "/infer/contrastmix_refine?image=t1")


@pytest.mark.parametrize(
    ("model", "image_id"), [("sparse_ids", "ct"), ("unet_retrain", "t1"), ("unet_retrain", "head")]
)
def test_slicer_round_trip_preserves_names_and_ids(
    client, directory, toy_unet, tmp_path, model, image_id
):
    bundle = toy_unet if model == "unet_retrain" else directory / "sparse"
    expected, report = run_command(directory, image_id, bundle, tmp_path / "out")
    client.open_scan(image_id)
    listed_names = list(client.segments)
    mask, parameters = client.run_inference(model)
    assert mask.grid.matches(expected.grid)
    assert list(client.segments) == listed_names
    assert len(np.unique(expected.array)) > len(report["structures"]) // 2 + 1
    for row in report["structures"]:
        assert np.array_equal(client.segments[row["structure"]], expected.array == row["label"])
    assert parameters["flags"] == report["flags"]
    for field in ("status", "cause"):
        values = [row[field] for row in report["structures"]]
        assert [row[field] for row in parameters["structures"]] == values

    # With an unexported segment in front, each `idx` exceeds its segment's voxel value.
    client.segments = {"background": expected.array == 0} | client.segments
    client.submit_label()
    stored = client.download_label()
    assert np.array_equal(stored.array, expected.array)
    assert stored.grid.matches(expected.grid)


def test_cropped_seg_nrrd_with_layers_is_stored_with_the_models_ids(client, tmp_path):
    client.open_scan("ct")
    box = np.s_[4:10, 5:12, 6:14]
    grid = client.scan.grid.crop(box)
    layers = np.zeros((2, *grid.shape), np.uint8)
    layers[0] = 3
    layers[1, :2] = 1
    vectors = [f"({x},{y},{z})" for x, y, z in grid.affine[:3].T * (-1, -1, 1)]
    header = [
        "NRRD0004\ntype: unsigned char\ndimension: 4\nspace: left-posterior-superior",
        f"sizes: {' '.join(map(str, layers.shape))}",
        f"space directions: none {' '.join(vectors[:3])}",
        f"kinds: list domain domain domain\nencoding: raw\nspace origin: {vectors[3]}",
        "Segment0_Name:=liver\nSegment0_Layer:=0\nSegment0_LabelValue:=3",
        "Segment1_Name:=aorta\nSegment1_Layer:=1\nSegment1_LabelValue:=1\n\n",
    ]
    path = tmp_path / "edited.seg.nrrd"
    path.write_bytes("\n".join(header).encode() + layers.tobytes("F"))
    label_info = [{"name": "liver", "idx": 1}, {"name": "aorta", "idx": 2}]
    client.upload_label(path, {"label_info": label_info, "model": "contrastmix_refine"})
    expected = np.zeros(client.scan.grid.shape, np.uint8)
    expected[box] = np.where(layers[1], 8, 6)
    assert np.array_equal(client.download_label().array, expected)


def test_unknown_segment_is_stored_unchanged_and_named_by_training(client):
    client.open_scan("t1")
    client.run_inference("unet_retrain")
    client.segments["lesion"] = ndimage.binary_erosion(client.segments["anterior"])
    client.submit_label()
    assert np.array_equal(
        client.download_label().array, load_array(client.directory / "submitted.nii.gz")
    )
    with pytest.raises(requests.HTTPError, match=r"422.*has the segment 'lesion'"):
        client.send("POST", "/train/unet_retrain?run_sync=true", json={})


def test_slicer_correction_of_a_head_trains_in_the_background(client):
    client.open_scan("head")
    client.run_inference("unet_retrain")
    before = sum(client.segments[name] for name in HEAD_NAMES).astype(np.uint8)
    corrected = ndimage.binary_erosion(before)
    for name in HEAD_NAMES:
        client.segments[name] = client.segments[name] & corrected
    client.submit_label()
    client.train_model(steps=20)
    mask, _ = client.run_inference("unet_retrain")
    ground_truth = corrected.astype(np.uint8)
    assert (
        compute_binary_dice(mask.array, ground_truth)
        > compute_binary_dice(before, ground_truth) + 0.005
    )


def test_documented_correction_trains_a_new_version(server, client, directory, tmp_path):
    """A 3 mm dilation of one organ gives a gain well above the variation between trainings."""
    shipped_weights = (ABDOMEN / "models" / "model.pt").read_bytes()
    client.open_scan("ct")
    mask, _ = client.run_inference("contrastmix_refine")
    before = client.segments["aorta"].astype(np.uint8)
    corrected = ndimage.binary_dilation(before).astype(np.uint8)
    save_nifti(tmp_path / "corrected.nii.gz", np.where(corrected, 8, mask.array), mask.grid.affine)
    run_script(server["train"].replace(": 50", ": 20"), tmp_path)
    client.run_inference("contrastmix_refine")
    after = client.segments["aorta"].astype(np.uint8)
    assert compute_binary_dice(after, corrected) > compute_binary_dice(before, corrected) + 0.005
    versions = client.get_info()["train_stats"]["contrastmix_refine"]["versions"]
    assert len(versions) == 2
    assert versions[1].startswith(str(directory))
    assert (ABDOMEN / "models" / "model.pt").read_bytes() == shipped_weights
