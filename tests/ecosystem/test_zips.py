import shlex
import subprocess

import numpy as np
import pytest

from shared_ops.workflows.segment import segment
from tests.ecosystem.pages import BARE_BIN_DIRECTORY, SHORT_TRAINING, read_code_blocks, run_script
from tests.helpers import BUNDLES, CT_NAMES, MRI_NAMES, get_mask_path, load_array, load_json

CHECK_WEIGHTS = """
import torch
assert len(networks) == 5
for name, network in networks.items():
    stored = torch.load(f"unpacked/{name}/models/model.pt")
    assert all(torch.equal(v, stored[k].to(v)) for k, v in network.state_dict().items())
END"""


def disable_network(script):
    """Wrap `script` in an empty network namespace, if the system permits one."""
    can_unshare = (
        subprocess.run("unshare -rn true", shell=True, capture_output=True).returncode == 0
    )
    return f"unshare -rn bash -ec {shlex.quote(script)}" if can_unshare else script


@pytest.fixture
def usage_script(work_directory, dataset):
    pack, load_all, usage = read_code_blocks("zips.md", DATA=dataset, **SHORT_TRAINING)
    run_script(pack + "cd zips; sha256sum -c *.sha256", work_directory)
    run_script(
        disable_network(load_all.removesuffix("END") + CHECK_WEIGHTS),
        work_directory,
        BARE_BIN_DIRECTORY,
    )
    return usage


def test_the_bare_environment_has_what_the_metadata_names_and_no_shiftseg(work_directory):
    installed = run_script("pip freeze", work_directory, BARE_BIN_DIRECTORY).lower().split()
    required = load_json(BUNDLES / CT_NAMES[0] / "configs/metadata.json")[
        "required_packages_version"
    ]
    assert {f"{name}=={version}" for name, version in required.items()} <= set(installed)
    run_script("python -c 'import shared_ops'", work_directory, BARE_BIN_DIRECTORY, status=1)


def test_zips_load_infer_and_train_without_shiftseg(
    usage_script, work_directory, t1_path, dataset, crops
):
    run_script(disable_network(usage_script), work_directory, BARE_BIN_DIRECTORY)
    mask = load_array(get_mask_path(work_directory / "out", "ct"))
    assert mask.any()
    assert np.array_equal(load_array(get_mask_path(work_directory / "results", "ct")), mask)

    def run_bundle_config(bundle, config_name, data, options=""):
        path_options = f"--dataset_dir {data} --output_dir {config_name}/{bundle.name}"
        command = f"python -m monai.bundle run --config_file {bundle}/configs/{config_name}.json"
        run_script(
            disable_network(f"{command} {path_options} {options}"),
            work_directory,
            BARE_BIN_DIRECTORY,
        )
        return work_directory / config_name / bundle.name

    run_bundle_config(work_directory / "run" / "bundle", "inference", "ct.nii.gz")
    for name in CT_NAMES + MRI_NAMES:
        scan, data = (
            (work_directory / "ct.nii.gz", dataset) if name in CT_NAMES else (t1_path, crops)
        )
        packed_output = run_bundle_config(work_directory / "unpacked" / name, "inference", scan)
        expected_output = work_directory / "expected" / name
        segment(scan, expected_output, BUNDLES / name)
        (file, *_) = sorted(expected_output.rglob("*.nii.gz")) or expected_output.glob("*.csv")
        assert file.read_bytes() == (packed_output / file.relative_to(expected_output)).read_bytes()
        trained = run_bundle_config(
            work_directory / "unpacked" / name, "train", data, *SHORT_TRAINING.values()
        )
        assert (trained / "bundle" / "models" / "model.pt").exists()


def test_a_version_clash_is_a_clear_error(usage_script, work_directory):
    (work_directory / "unpacked/unet_retrain/shared_ops/__init__.py").write_text(
        '__version__ = "9.0"'
    )
    loads = "; ".join(
        f"load('{name}', bundle_dir='unpacked')" for name in (CT_NAMES[0], MRI_NAMES[0])
    )
    output = run_script(
        f'python -c "from monai.bundle import load; {loads}"',
        work_directory,
        BARE_BIN_DIRECTORY,
        status=1,
    )
    assert "needs version 9.0 of shared_ops, but this process has loaded version" in output
