import itk
import nibabel as nib
import numpy as np
import pytest
import torch
from nibabel.affines import from_matvec
from scipy.spatial.transform import Rotation

from shared_ops.cli.main import main
from shared_ops.images.geometry import Grid, make_ras_grid
from shared_ops.io.nifti import write_displacements
from shared_ops.io.reader import read_labels, read_volume
from shared_ops.metrics.overlap import compute_dice
from shared_ops.phantom.pairs import simulate_noncontrast
from shared_ops.registration import Deformation, register_volumes
from tests.helpers import (
    REAL_DATA,
    compute_displacements,
    load_array,
    load_json,
    needs_real_data,
    save_nifti,
)

CPU = torch.device("cpu")
OUTPUT_FILES = {
    "warped.nii.gz",
    "warped_labels.nii.gz",
    "field.nii.gz",
    "preview.png",
    "report.json",
}


def run_register(fixed, moving, output_directory, *options):
    return main(
        ["register", str(fixed), str(moving), "-o", str(output_directory), *map(str, options)]
    )


@pytest.fixture(scope="module")
def pair(phantom, tmp_path_factory):
    """Scans that differ in spacing, axis order, tilt, origin and coverage; and the result."""
    directory = tmp_path_factory.mktemp("pair")
    scan = read_volume(phantom[0])
    labels = read_labels(phantom[1])
    simulated = simulate_noncontrast(scan, labels)
    tilt = from_matvec(Rotation.from_euler("z", 4, degrees=True).as_matrix(), [300, -40, 700])
    for name, image in (("fixed", simulated.image), ("truth", simulated.labels)):
        cropped = image.slicer[40:150, 25:115, 22:48].as_reoriented([[1, -1], [0, 1], [2, -1]])
        save_nifti(directory / f"{name}.nii", np.asarray(cropped.dataobj), tilt @ cropped.affine)
    assert (
        run_register(directory / "fixed.nii", phantom[0], directory / "out", "--labels", phantom[1])
        == 0
    )
    return directory


def test_warped_labels_match_the_ground_truth_and_similarity_increases(pair):
    output_directory = pair / "out"
    assert {path.name for path in output_directory.iterdir()} == OUTPUT_FILES
    scores = compute_dice(
        load_array(output_directory / "warped_labels.nii.gz"), load_array(pair / "truth.nii"), 13
    )
    assert scores[[0, 1, 2, 5, 6]].min() > 0.9
    report = load_json(output_directory / "report.json")
    none, affine, deformable = report["similarity"].values()
    assert none < affine < deformable
    assert report["folded_share"] <= 0.001
    assert np.allclose(
        nib.load(output_directory / "warped.nii.gz").affine, nib.load(pair / "fixed.nii").affine
    )


def test_itk_reproduces_the_warped_image_from_the_field(pair, phantom):
    field = itk.imread(str(pair / "out" / "field.nii.gz"), itk.Vector[itk.F, 3])
    moving, warped = (
        itk.imread(str(p), itk.F) for p in (phantom[0], pair / "out" / "warped.nii.gz")
    )
    itk_warped = itk.warp_image_filter(
        moving,
        displacement_field=field,
        output_parameters_from_image=warped,
        edge_padding_value=-1000,
    )
    # The warped image is rounded to whole HU, and the field to 1/256 mm.
    assert np.abs(np.asarray(itk_warped) - np.asarray(warped)).max() < 2.5
    assert np.asarray(warped).std() > 50


@needs_real_data
def test_simulated_breathing_is_recovered_to_two_millimetres():
    scan, labels = (
        read(REAL_DATA / "btcv" / kind / "btcv_0037.nii.gz").crop(np.s_[20:236, 30:220, 55:95])
        for read, kind in ((read_volume, "images"), (read_labels, "labels"))
    )
    simulated = simulate_noncontrast(scan, labels)
    grid = type(scan.grid)(simulated.image.shape, simulated.image.affine)
    fixed = type(scan)(np.asarray(simulated.image.dataobj), grid, scan.path, scan.header)
    displacements = compute_displacements(register_volumes(fixed, scan, CPU).deformation, grid)
    expected = compute_displacements(simulated.motion, grid)
    organs = np.asarray(simulated.labels.dataobj) > 0
    assert expected.norm(dim=-1)[organs].mean() >= 10
    assert (displacements - expected).norm(dim=-1)[organs].mean() <= 2


def test_non_ct_scans_are_registered(phantom):
    scan = read_volume(phantom[0]).crop(np.s_[60:130, 40:100, 35:60])
    translated_grid = type(scan.grid)(
        scan.grid.shape, from_matvec(np.eye(3), [9, 0, -5]) @ scan.grid.affine
    )
    moving = type(scan)(
        (300 - scan.array.clip(-200, 300)) / 7, translated_grid, scan.path, scan.header
    )
    fixed = type(scan)(scan.array.clip(-200, 300) + 500, scan.grid, scan.path, scan.header)
    displacements = compute_displacements(
        register_volumes(fixed, moving, CPU).deformation, scan.grid
    )
    assert (displacements - torch.tensor([9, 0, -5])).norm(dim=-1).mean() < 1


def corrupt_array(kind, image):
    array = np.asarray(image.dataobj, np.float32)
    if kind == "constant":
        return np.full_like(array, 40)
    if kind == "nan":
        array[3, 3, 3] = np.nan
    if kind == "unrelated":
        return np.random.default_rng(0).normal(0, 100, array.shape).astype(np.float32)
    return array[:, :, :3] if kind == "thin" else array


@pytest.mark.parametrize(
    ("kind", "message"),
    [("constant", "blank"), ("nan", "NaN"), ("unrelated", "no anatomy in"), ("thin", "mm thick")],
)
def test_an_invalid_scan_is_an_error_and_writes_no_output(dataset, tmp_path, capsys, kind, message):
    image = nib.load(dataset / "image0.nii.gz")
    corrupt_path = save_nifti(tmp_path / "bad.nii", corrupt_array(kind, image), image.affine)
    assert run_register(dataset / "image1.nii.gz", corrupt_path, tmp_path / "out") == 1
    error = capsys.readouterr().err
    assert error.startswith(f"error: {corrupt_path}: ")
    assert message in error
    assert not (tmp_path / "out").exists()


@needs_real_data
def test_registering_a_pelvis_to_an_upper_abdomen_is_an_error(tmp_path, capsys):
    scan = nib.load(REAL_DATA / "btcv" / "images" / "btcv_0037.nii.gz")
    for name, slices in (("pelvis", np.s_[:20]), ("abdomen", np.s_[68:92])):
        nib.save(scan.slicer[:, :, slices], tmp_path / f"{name}.nii")
    assert run_register(tmp_path / "pelvis.nii", tmp_path / "abdomen.nii", tmp_path / "out") == 1
    assert "no anatomy in common" in capsys.readouterr().err


def test_only_an_earlier_registration_is_replaced(dataset, phantom, tmp_path, capsys):
    scans = [dataset / f"image{i}.nii.gz" for i in range(2)]
    output_directory = tmp_path / "out"
    assert run_register(*scans, output_directory, "--labels", phantom[1]) == 1
    assert run_register(*scans, output_directory, "--labels", dataset / "label1.nii.gz") == 0
    assert run_register(*scans, output_directory) == 0
    assert {path.name for path in output_directory.iterdir()} == OUTPUT_FILES - {
        "warped_labels.nii.gz"
    }
    assert run_register(scans[0], output_directory / "warped.nii.gz", output_directory) == 2
    (tmp_path / "preview.png").write_text("user file")
    assert run_register(*scans, tmp_path) == 2
    assert (tmp_path / "preview.png").read_text() == "user file"
    (output_directory / "warped.nii.gz").write_text("edited")
    assert run_register(*scans, output_directory) == 2
    assert (output_directory / "warped.nii.gz").read_text() == "edited"
    errors = capsys.readouterr().err
    assert all(text in errors for text in ("not on the grid", "is an input", "not from an earlier"))


def test_a_field_written_in_slabs_equals_the_whole_one(tmp_path):
    coarse = make_ras_grid((9, 8, 7), (20, 20, 20))
    affine = np.eye(4)
    affine[:3] += np.random.default_rng(0).normal(0, 0.05, (3, 4))
    deformation = Deformation(affine, 5 * torch.randn(3, 9, 8, 7), coarse)
    target = Grid((150, 160, 170), np.diag([-1.0, 1, 0.8, 1])[:, [1, 0, 2, 3]])
    parts = [(axis, cropped.numpy()) for axis, cropped in deformation.iterate_displacements(target)]
    write_displacements(parts, target, tmp_path / "field.nii.gz")
    stored = np.asarray(nib.load(tmp_path / "field.nii.gz").dataobj)[:, :, :, 0] * (-1, -1, 1)
    assert len(parts) > 3
    assert np.abs(stored - compute_displacements(deformation, target).numpy()).max() < 0.0021
