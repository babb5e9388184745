import json
import logging

import nibabel as nib
import numpy as np
import pytest
from hypothesis import settings

from shared_ops.images.label_ids import remap_labels
from shared_ops.io.reader import read_labels, read_volume
from shared_ops.phantom import paint_phantom
from shared_ops.phantom.crops import generate_crop
from shared_ops.phantom.pairs import simulate_noncontrast
from shared_ops.workflows.segment import segment
from tests.helpers import get_mask_path, save_nifti, train_ct, train_mri

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _restore_log_handlers():
    """A bundle's logging.conf replaces the root logger's handlers."""
    handlers = logging.root.handlers[:]
    yield
    logging.root.handlers[:] = handlers


@pytest.fixture(scope="session")
def phantom(tmp_path_factory):
    """Paths of a generated scan and of its labels."""
    directory = tmp_path_factory.mktemp("phantom")
    paths = directory / "scans" / "ct.nii.gz", directory / "truth" / "ct.nii.gz"
    for image, path in zip(paint_phantom((2.0, 2.2, 4.0)), paths, strict=True):
        path.parent.mkdir()
        nib.save(image, path)
    return paths


@pytest.fixture(scope="session")
def segmented(phantom, tmp_path_factory):
    """The output directory of the pretrained cascade for `phantom`."""
    output_directory = tmp_path_factory.mktemp("segmented")
    segment(phantom[0], output_directory)
    return output_directory


@pytest.fixture(scope="session")
def dataset(tmp_path_factory):
    """Three small generated cases that show every organ, with a datalist."""
    directory = tmp_path_factory.mktemp("dataset")
    cases = []
    for seed in range(3):
        case = {"image": f"image{seed}.nii.gz", "label": f"label{seed}.nii.gz"}
        for image, name in zip(paint_phantom((3.0, 3.0, 3.0), seed), case.values(), strict=True):
            nib.save(image.slicer[45:85, 30:78, 42:74], directory / name)
        cases.append(case)
    (directory / "split.json").write_text(
        json.dumps({"training": cases[:2], "validation": cases[2:]})
    )
    return directory


@pytest.fixture(scope="session")
def nnunet_task(dataset, tmp_path_factory):
    """The cases of `dataset` in nnU-Net's layout, with both kidneys as 7 and the liver as 40."""
    directory = tmp_path_factory.mktemp("Dataset001")
    for seed in range(3):
        scan = read_volume(dataset / f"image{seed}.nii.gz")
        labels = remap_labels(
            read_labels(dataset / f"label{seed}.nii.gz").array, {2: 7, 3: 7, 6: 40}
        )
        save_nifti(directory / "imagesTr" / f"case{seed}_0000.nii.gz", scan.array, scan.grid.affine)
        save_nifti(directory / "labelsTr" / f"case{seed}.nii.gz", labels, scan.grid.affine)
    description = {
        "channel_names": {"0": "CT"},
        "labels": {"background": 0, "Liver": 40, "Both kidneys": 7},
    }
    (directory / "dataset.json").write_text(json.dumps(description))
    return directory


@pytest.fixture(scope="session")
def small(dataset):
    """A small crop of the upper abdomen, which the pretrained cascade segments quickly."""
    return read_volume(dataset / "image0.nii.gz")


@pytest.fixture(scope="session")
def small_mask(small, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("small")
    segment(small.path, output_directory)
    return read_labels(get_mask_path(output_directory, "image0"))


@pytest.fixture(scope="session")
def new_coarse(dataset, tmp_path_factory):
    """A newly trained coarse bundle, of another size than the shipped one."""
    overrides = {"coarse_network#channels": [8, 8, 16, 16], "coarse_network#blocks": 1}
    return train_ct("coarse_unetr", dataset, tmp_path_factory.mktemp("coarse"), **overrides)


@pytest.fixture(scope="session")
def studies(phantom, tmp_path_factory):
    """Three small simulated studies, each with an invalid label file that must not be read."""
    directory = tmp_path_factory.mktemp("studies")
    box = np.s_[60:135, 36:110, 30:58]
    scan = read_volume(phantom[0]).crop(box)
    labels = read_labels(phantom[1]).crop(box)
    for seed, name in enumerate(("a <b>", "b", "c")):
        save_nifti(
            directory / name / "contrast.nii",
            scan.array + np.int16(40 + seed) * (labels.array > 0),
            scan.grid.affine,
        )
        noncontrast = simulate_noncontrast(scan, labels, seed, motion_mm=6, noise_hu=5)
        nib.save(noncontrast.image, directory / name / "noncontrast.nii")
        (directory / name / "noncontrast_labels.nii").write_text("never read")
    return directory


@pytest.fixture(scope="session")
def crops(tmp_path_factory):
    """Eight generated hippocampus crops with labels, and a datalist."""
    directory = tmp_path_factory.mktemp("crops")
    cases = [
        {"image": f"images/s{index}.nii", "label": f"labels/s{index}.nii"} for index in range(8)
    ]
    for seed, case in enumerate(cases):
        for array, name in zip(generate_crop(seed), case.values(), strict=True):
            save_nifti(directory / name, array)
    (directory / "split.json").write_text(
        json.dumps({"training": cases[:6], "validation": cases[6:]})
    )
    return directory


@pytest.fixture(scope="session")
def toy_unet(crops, tmp_path_factory):
    """A small U-Net bundle trained on `crops`."""
    settings = {"network_def#channels": [8, 8, 8], "epochs": 2, "steps_per_epoch": 50}
    settings |= {"patch_size": [24, 40, 24], "learning_rate": 0.02, "freeze_norm_after": 0.5}
    settings |= {"augmentation#1#prob": 0.2, "augmentation#0#decoys": 0, "distortions": {}}
    return train_mri("unet_retrain", crops, tmp_path_factory.mktemp("unet"), **settings)


@pytest.fixture(scope="session")
def toy_generator(crops, tmp_path_factory):
    settings = {"network_def#channels": 8, "steps_per_epoch": 5, "learning_rate": 0.01}
    return train_mri("cddgan_disentangle", crops, tmp_path_factory.mktemp("gan"), **settings)
