"""Statuses of generated scans, with the ground truth as the prediction."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import ndimage

from shared_ops.images.geometry import Grid
from shared_ops.io.field_of_view import find_field_of_view
from shared_ops.io.reader import read_volume
from shared_ops.io.volume import Volume, make_nifti_header
from shared_ops.outputs.result_writer import ResultWriter
from shared_ops.outputs.scan_measurements import ScanMeasurements, load_measurement
from shared_ops.phantom import paint_phantom
from shared_ops.tasks.abdomen.atlas import ORGANS
from shared_ops.utils.errors import UsageError
from shared_ops.workflows.measure import measure
from tests.helpers import BUNDLES, get_mask_path, load_array, load_csv, load_json, save_nifti

NAMES = dict(enumerate(ORGANS, start=1))
IDS = {name: label for label, name in NAMES.items()}
LARGE_ORGANS = ("liver", "spleen", "right_kidney", "left_kidney")
MEASUREMENTS = ["abdomen.OrganAssessment", "abdomen.AortaMeasurement"]
SETTINGS = {"modality": "CT", "window": (-115, 250), "measurements": MEASUREMENTS}


@pytest.fixture(scope="module")
def generated():
    image, labels = paint_phantom((4.0, 4.0, 4.0))
    grid = Grid(image.shape, image.affine)
    scan = Volume(np.asarray(image.dataobj), grid, Path("ct.nii"), make_nifti_header(grid))
    return scan, np.asarray(labels.dataobj)


def compute_rows(scan, labels, names=NAMES, quality=None, flags=(), measurement_names=MEASUREMENTS):
    measurements = [load_measurement(name) for name in measurement_names]
    box = find_field_of_view(scan, -115)
    result = ScanMeasurements(
        scan, labels, names, SETTINGS["window"], measurements, box, quality or {}, flags
    )
    result.finalize_rows(names)
    return {row["structure"]: row for row in result.rows}


def get_statuses(rows, names=LARGE_ORGANS):
    return [rows[name]["status"] for name in names]


def erase_organ(labels, name):
    return labels * (labels != IDS[name])


def find_box(labels, name):
    return ndimage.find_objects(labels)[IDS[name] - 1]


def crop_axis(scan, labels, axis, start, stop):
    box = [slice(0, size) for size in labels.shape]
    box[axis] = slice(*slice(start, stop).indices(labels.shape[axis]))
    return scan.crop(tuple(box)), labels[tuple(box)]


def crop_liver_top(scan, labels):
    return crop_axis(scan, labels, 2, find_box(labels, "liver")[2].stop - 14, None)


def test_a_clean_scan_needs_no_review(generated):
    rows = compute_rows(*generated)
    assert get_statuses(rows) == ["ok"] * 4
    assert get_statuses(rows, ("aorta", "oesophagus")) == ["cut off"] * 2
    assert [row["cause"] for row in rows.values()] == [None] * len(NAMES)


@pytest.mark.parametrize("padding", [-3024, -1024, -1000, 0])
def test_a_reconstruction_circle_cuts_organs_and_keeps_their_intensity(generated, padding):
    scan, labels = generated
    offsets = np.indices(labels.shape[:2]).T - np.array(labels.shape[:2]) / 2
    radius_mm = 4 * np.linalg.norm(offsets, axis=2).T[..., None]
    padded = replace(scan, array=np.where(radius_mm > 100, np.int16(padding), scan.array))
    # A network's mask overlaps the padding by up to a voxel.
    rows = compute_rows(padded, labels * (radius_mm <= 103))
    assert get_statuses(rows, ("liver", "spleen")) == ["cut off"] * 2
    expected_hu = scan.array[(labels == IDS["liver"]) & (radius_mm <= 100)].mean()
    assert rows["liver"]["mean_intensity"] == pytest.approx(expected_hu, abs=0.3)


@pytest.mark.parametrize(("gap_slices", "expected"), [(2, "cut off"), (4, "ok")])
def test_a_small_mask_that_ends_just_before_the_scan_is_cut_off(generated, gap_slices, expected):
    scan, labels = generated
    start = find_box(labels, "gallbladder")[2].start - gap_slices
    rows = compute_rows(*crop_axis(scan, labels, 2, start, None))
    assert rows["gallbladder"]["status"] == expected


@pytest.mark.parametrize(
    ("name", "axis", "keeps_upper_part"),
    [
        ("right_kidney", 2, True),
        ("spleen", 2, False),
        ("spleen", 0, True),
        ("gallbladder", 1, False),
    ],
)
def test_an_organ_beyond_any_face_is_outside_the_scan(generated, name, axis, keeps_upper_part):
    scan, labels = generated
    side = find_box(labels, name)[axis]
    limits = (side.stop, None) if keeps_upper_part else (0, side.start)
    row = compute_rows(*crop_axis(scan, labels, axis, *limits))[name]
    assert (row["status"], row["volume_ml"]) == ("outside scan", None)


def test_an_organ_under_padding_is_outside_the_scan(generated):
    scan, labels = generated
    is_padding = np.arange(labels.shape[0])[:, None, None] < find_box(labels, "spleen")[0].stop
    padded = replace(scan, array=np.where(is_padding, np.int16(-1024), scan.array))
    assert compute_rows(padded, labels * ~is_padding)["spleen"]["status"] == "outside scan"


@pytest.mark.parametrize("name", ["spleen", "right_kidney", "left_kidney", "gallbladder"])
def test_a_removed_organ_is_absent(generated, name):
    scan, labels = generated
    row = compute_rows(scan, erase_organ(labels, name))[name]
    assert (row["status"], row["volume_ml"]) == ("absent", 0)


def test_situs_inversus_mirrors_the_expected_positions(generated):
    scan, labels = generated
    scan, labels = crop_axis(scan, labels, 0, find_box(labels, "spleen")[0].stop, None)
    mirrored = replace(scan, array=scan.array[::-1].copy())
    rows = compute_rows(mirrored, labels[::-1].copy(), flags=["situs inversus"])
    assert rows["spleen"]["status"] == "outside scan"


@pytest.mark.parametrize(("liver_quality", "expected"), [(0.5, "review"), (0.95, "ok")])
def test_sides_need_review_without_a_confident_liver_or_spleen(generated, liver_quality, expected):
    scan, labels = generated
    rows = compute_rows(scan, erase_organ(labels, "spleen"), quality={IDS["liver"]: liver_quality})
    assert get_statuses(rows, ("left_kidney", "right_kidney")) == [expected] * 2
    assert rows["pancreas"]["status"] == "ok"


def test_a_missing_pancreas_needs_review(generated):
    scan, labels = generated
    row = compute_rows(scan, erase_organ(labels, "pancreas"))["pancreas"]
    assert (row["status"], row["cause"]) == ("review", "not found, although it is rarely absent")


def test_custom_labels_are_absent_only_where_coverage_is_evident(generated):
    scan, labels = generated
    names = {IDS["liver"]: "Liver", IDS["right_kidney"]: "kidney_right", 20: "tumour"}
    labels = labels * np.isin(labels, list(names))
    assert get_statuses(compute_rows(scan, labels, names), names.values()) == ["ok", "ok", "absent"]
    rows = compute_rows(*crop_liver_top(scan, labels), names)
    assert get_statuses(rows, names.values()) == ["cut off", "outside scan", "review"]


@pytest.mark.parametrize("factor", [0.5, 1.5])
def test_wrong_voxel_sizes_need_review(generated, factor):
    scan, labels = generated
    grid = Grid(labels.shape, scan.grid.affine @ np.diag([factor, factor, factor, 1]))
    rows = compute_rows(replace(scan, grid=grid), labels)
    assert {row["status"] for row in rows.values()} == {"review"}
    assert all("implausible size" in row["cause"] for row in rows.values())


def test_a_small_body_needs_review_where_every_organ_is_cut_off(generated):
    scan, labels = crop_liver_top(*generated)
    grid = Grid(labels.shape, scan.grid.affine @ np.diag([0.55, 0.55, 0.55, 1]))
    assert "body's diameter" in compute_rows(replace(scan, grid=grid), labels)["liver"]["cause"]


def test_an_implausible_organ_does_not_affect_the_others(generated):
    scan, labels = generated
    kidney = labels == IDS["left_kidney"]
    remnant = np.where(ndimage.binary_erosion(kidney, iterations=3), labels, labels * ~kidney)
    assert get_statuses(compute_rows(scan, remnant)) == ["ok", "ok", "ok", "review"]


@pytest.mark.parametrize("artefact", ["metal", "streaks"])
def test_an_artefact_affects_the_organs_in_and_next_to_its_slices(generated, artefact):
    scan, labels = generated
    start = find_box(labels, "right_kidney")[2].start
    slices = slice(start, start + 6)
    values = scan.array.astype(np.float32)
    if artefact == "metal":
        values[[44, 54], 25, slices] = 3071
    else:
        x, y = np.indices(labels.shape[:2]) - np.array([49, 25])[:, None, None]
        values[..., slices] += 170 * np.sin(40 * np.arctan2(y, x))[..., None]
    # As a network does, the mask misses what the artefact hides.
    labels = erase_organ(labels, "gallbladder")
    labels[..., slices] = 0
    rows = compute_rows(replace(scan, array=values), labels)
    assert f"artefact: {artefact}" in rows["right_kidney"]["cause"]
    assert get_statuses(rows, ("gallbladder", "spleen")) == ["review", "ok"]


def test_a_surgical_clip_and_ordinary_noise_need_no_review(generated):
    scan, labels = generated
    values = scan.array + np.random.default_rng(0).normal(0, 25, labels.shape)
    values[50, 40, find_box(labels, "gallbladder")[2].start] = 3071
    assert get_statuses(compute_rows(replace(scan, array=values), labels)) == ["ok"] * 4


def test_the_recommended_filter_keeps_valid_measurements_of_partly_covered_organs(generated):
    whole = compute_rows(*generated)
    scan, labels = generated
    partial = crop_axis(scan, labels, 2, find_box(labels, "liver")[2].stop - 25, None)
    rows = compute_rows(*partial)
    assert get_statuses(rows, ("liver", "aorta")) == ["cut off"] * 2
    column = "eroded_mean_intensity"
    assert rows["liver"][column] == pytest.approx(whole["liver"][column], abs=1)
    assert rows["aorta"]["diameter_mm"] == pytest.approx(whole["aorta"]["diameter_mm"], abs=2)

    liver = compute_rows(*partial, quality={IDS["liver"]: 0.6})["liver"]
    assert liver["status"] == "review"
    assert liver["cause"] == "low confidence: quality 0.600, expected at least 0.72; cut off"


def test_only_the_listed_measurements_run(generated):
    scan, labels = generated
    rows = compute_rows(
        scan, erase_organ(labels, "pancreas"), measurement_names=["abdomen.AortaMeasurement"]
    )
    assert rows["pancreas"]["status"] == "absent"
    assert rows["aorta"]["diameter_mm"] > 0
    rows = compute_rows(scan, labels, measurement_names=[])
    assert "diameter_mm" not in rows["aorta"]


@pytest.mark.parametrize("name", ["abdomen.Typo", "typo.Typo", "abdomen.OrientationCheck", "", 1])
def test_an_unknown_measurement_is_rejected(name):
    with pytest.raises(UsageError, match="unknown measurement"):
        load_measurement(name)


def write_result(directory, generated, item_fields, **scan_fields):
    """Write the ground truth as a model's result, and return the output directory."""
    scan, labels = generated
    scan = read_volume(save_nifti(directory / "ct.nii", scan.array, scan.grid.affine))
    bundle = BUNDLES / "contrastmix_refine"
    weights = bundle / "models" / "model.pt"
    output_directory = directory / "out"
    writer = ResultWriter(
        output_directory, bundle, weights, list(ORGANS), **SETTINGS, spacing=(4, 4, 4), device="cpu"
    )
    item = {
        "name": "ct",
        "image": scan.path,
        "source": str(scan.path),
        "identity": str(scan.path),
        "redactions": {},
        "stamp": "",
        "reason": None,
        "scan": replace(scan, **scan_fields),
        "scanned": find_field_of_view(scan, -115),
        "pred": torch.from_numpy(labels.copy())[None],
        "labels": list(ORGANS),
        "maps": {},
        "quality": {},
    }
    writer.write(item | item_fields, {})
    return output_directory


def read_rows(output_directory):
    measure(output_directory)
    return {row["structure"]: row for row in load_csv(output_directory / "volumes.csv")}


def test_the_readers_warnings_and_review_reasons_are_reported(generated, tmp_path, capsys):
    fields = {"warnings": ("shear removed",), "review_reasons": ("conflicting header",)}
    output_directory = write_result(tmp_path, generated, {}, **fields)
    assert "ct.nii: shear removed" in capsys.readouterr().err
    (output_directory / "ct" / "preview.png").unlink()
    rows = read_rows(output_directory)
    assert {row["status"] for row in rows.values()} == {"review"}
    assert rows["liver"]["cause"] == "conflicting header"
    assert "shear removed" in load_json(output_directory / "ct" / "report.json")["flags"]


def test_an_edit_clears_only_the_low_confidence_of_the_edited_structure(generated, tmp_path):
    quality = {IDS["liver"]: 0.5, IDS["left_kidney"]: 0.5}
    reasons = {IDS["right_kidney"]: ["artefact: signal void"]}
    fields = {"quality": quality, "review_reasons": reasons}
    output_directory = write_result(tmp_path, generated, fields)
    assert get_statuses(read_rows(output_directory)) == ["review", "ok", "review", "review"]

    path = get_mask_path(output_directory, "ct")
    labels = load_array(path)
    for name in ("liver", "right_kidney"):
        labels[tuple(np.argwhere(labels == IDS[name])[0])] = 0
    save_nifti(path, erase_organ(labels, "pancreas"), generated[0].grid.affine)
    rows = read_rows(output_directory)
    assert get_statuses(rows) == ["ok", "ok", "review", "review"]
    assert rows["pancreas"]["status"] == "absent"
    flags = load_json(output_directory / "ct" / "report.json")["flags"]
    assert "right_kidney: review (artefact: signal void)" in flags
    assert not any(flag.startswith("liver") for flag in flags)


def test_a_result_of_other_code_gets_the_current_checks(generated, tmp_path):
    output_directory = write_result(tmp_path, generated, {"quality": {IDS["liver"]: 0.5}})
    path = output_directory / "ct" / "report.json"
    report = load_json(path) | {"measured_code_sha256": "other"}
    for record in report["evidence"]:
        record["review_reasons"] = []
    path.write_text(json.dumps(report))
    assert read_rows(output_directory)["liver"]["status"] == "review"


def test_an_unknown_measurement_in_a_report_fails_that_scan(generated, tmp_path):
    output_directory = write_result(tmp_path, generated, {})
    path = output_directory / "ct" / "report.json"
    report = load_json(path) | {"measured_code_sha256": "other"}
    report["settings"]["measurements"] = ["abdomen.Removed"]
    path.write_text(json.dumps(report))
    (cause,) = measure(output_directory).failures.values()
    assert "report.json: unknown measurement 'abdomen.Removed'" in cause


def test_outside_scan_survives_measuring_again(generated, tmp_path):
    output_directory = write_result(tmp_path, crop_liver_top(*generated), {})
    (output_directory / "ct" / "preview.png").unlink()
    row = read_rows(output_directory)["right_kidney"]
    assert (row["status"], row["volume_ml"]) == ("outside scan", "")
