import csv
import json
from pathlib import Path

import monai.bundle
import nibabel as nib
import numpy as np
import pytest
import torch

from shared_ops.cli.main import main

ROOT = Path(__file__).parent.parent
BUNDLES = ROOT / "bundles"
CT_NAMES = ("coarse_unetr", "contrastmix_refine")
MRI_NAMES = ("unet_retrain", "cddgan_disentangle", "domain_classifier")
REAL_DATA = ROOT.parent / "shared" / "data"
needs_real_data = pytest.mark.skipif(
    not REAL_DATA.is_dir(), reason="real data is not at ../shared/data"
)

# An axis order other than RAS.
HEAD_FIRST = np.array([[2, -1], [0, -1], [1, 1]])
# Settings for a training run of a few seconds.
QUICK_SETTINGS = {
    "epochs": 1,
    "steps_per_epoch": 2,
    "batch_size": 2,
    "patch_size": [32, 32, 24],
    "track": False,
    "device": "cpu",
    "validate#evaluator#de_enhance": "$None",
}


def save_nifti(path, array, affine=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(array, np.eye(4) if affine is None else affine), path)
    return path


def load_array(path):
    return np.asarray(nib.load(path).dataobj)


def compute_displacements(deformation, grid):
    """(X, Y, Z, 3) in mm, computed independently of the slab-wise implementation."""
    points = np.moveaxis(np.indices(grid.shape), 0, -1)
    points = nib.affines.apply_affine(grid.affine, points)
    deformed = points + deformation.resample_field(grid).movedim(0, -1).numpy()
    return torch.from_numpy(nib.affines.apply_affine(deformation.affine, deformed) - points)


def load_json(path):
    return json.loads(path.read_text())


def load_csv(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def run_abdomen(*arguments):
    return main(["abdomen", *map(str, arguments)])


def get_mask_path(output_directory, name):
    return output_directory / name / f"{name}_seg.nii.gz"


def run_config(bundle, run_id, *configs, **overrides):
    """`python -m monai.bundle run`, in this process. `bundle` is a shipped name or a path."""
    files = [str(BUNDLES / bundle / "configs" / f"{name}.json") for name in configs]
    overrides = {
        key: str(value) if isinstance(value, Path) else value for key, value in overrides.items()
    }
    monai.bundle.run(run_id, config_file=files, **overrides)


def train_ct(bundle, dataset, output_dir, *overlays, **overrides):
    settings = QUICK_SETTINGS | {"dataset_dir": dataset, "output_dir": output_dir} | overrides
    run_config(bundle, "training", "train", *overlays, **settings)
    return output_dir / "bundle"


def train_mri(bundle, dataset, output_dir, *overlays, **overrides):
    settings = {"epochs": 1, "steps_per_epoch": 2, "batch_size": 2, "track": False, "device": "cpu"}
    settings |= {"dataset_dir": dataset, "output_dir": output_dir} | overrides
    run_config(bundle, "training", "train", *overlays, **settings)
    return output_dir / "bundle"


def read_printed_metrics(capsys):
    lines = (line.split() for line in capsys.readouterr().out.splitlines())
    return {
        fields[0]: float(fields[1]) for fields in lines if fields and fields[0].startswith("val_")
    }
