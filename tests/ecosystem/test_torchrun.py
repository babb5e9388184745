import numpy as np
import pytest
import torch
from mlflow import MlflowClient

from tests.ecosystem.pages import find_free_port, read_code_blocks, run_script, start_script
from tests.helpers import BUNDLES, CT_NAMES, MRI_NAMES, ROOT, load_csv, load_json, save_nifti

SINGLE_PROCESS_COMMAND = "OMP_NUM_THREADS=1 shiftseg"


@pytest.mark.parametrize("name", CT_NAMES + MRI_NAMES)
def test_two_processes_train_one_network_on_disjoint_cases(name, request, work_directory):
    options = "--epochs 2 --steps_per_epoch 3 --batch_size 2 --max_minutes 60"
    options += " --discriminator_interval 2" * (name == "cddgan_disentangle")
    replacements = {"-m monai.bundle": ROOT / "tests/ecosystem/spy.py", "--epochs 60": options}
    data = request.getfixturevalue("dataset" if name in CT_NAMES else "crops")
    run_script(
        read_code_blocks("torchrun.md", BUNDLE=BUNDLES / name, DATA=data, **replacements)[0],
        work_directory,
    )
    first, second = (torch.load(work_directory / f"rank{rank}.pt") for rank in (0, 1))
    assert all(torch.equal(v, second["weights"][k]) for k, v in first["weights"].items())
    changed = {
        k.split(".")[0] for k, v in first["start"].items() if not v.equal(first["weights"][k])
    }
    assert changed == {"generator", "discriminator"} if name == "cddgan_disentangle" else changed
    assert all(set(first["cases"][epoch]).isdisjoint(second["cases"][epoch]) for epoch in (1, 2))
    assert (first["saves"], second["saves"]) == (2, 0)
    assert (work_directory / "run" / "bundle").is_dir()
    client = MlflowClient(f"sqlite:///{work_directory}/run/mlruns.db")
    assert len(client.search_runs([client.get_experiment_by_name(name).experiment_id])) == 1


def read_output_files(output_directory):
    return {
        file.name: file.read_bytes()
        for file in [*output_directory.glob("*/*.nii.gz"), *output_directory.glob("*.csv")]
    }


@pytest.mark.parametrize("node_count", [1, 2])
def test_a_sharded_cohort_gives_the_single_process_result(node_count, small, work_directory):
    for name, shift in (("a/ct", 0), ("b/ct", 5), ("c", 1024), ("d", 10)):
        save_nifti(work_directory / "scans" / f"{name}.nii", small.array + shift, small.grid.affine)
    if node_count == 2:
        (work_directory / "scans" / "c.nii").unlink()
    run_script(
        f"{SINGLE_PROCESS_COMMAND} abdomen scans -o alone", work_directory, status=2 - node_count
    )
    if node_count == 1:
        assert (
            run_script(read_code_blocks("torchrun.md")[1], work_directory, status=1).count(
                "Segmented 3 of 4"
            )
            == 1
        )
    else:
        replacements = {"HOST": "127.0.0.1", "29500": find_free_port()}
        first, second = (
            f"OMP_NUM_THREADS=1 {read_code_blocks('torchrun.md', NODE=n, **replacements)[3]}"
            for n in (0, 1)
        )
        with start_script(second, work_directory) as second_node:
            run_script(first, work_directory)
        assert second_node.returncode == 0
    assert len(load_csv(work_directory / "out" / "volumes.csv")) == 41 - node_count
    assert read_output_files(work_directory / "out") == read_output_files(work_directory / "alone")


def test_sharded_registration_gives_the_single_process_result(studies, work_directory):
    replacements = {" pairs ": f" {studies} ", "--steps 600": "--steps 2"}
    run_script(read_code_blocks("torchrun.md", **replacements)[2], work_directory)
    run_script(
        f"{SINGLE_PROCESS_COMMAND} adapt abdomen {studies} -o alone --steps 2", work_directory
    )
    assert load_json(work_directory / "site" / "report.json") == load_json(
        work_directory / "alone" / "report.json"
    )
    files = list(work_directory.glob("alone/work/aligned/*.npz"))
    for file in files:
        distributed_arrays = np.load(
            work_directory / "site" / file.relative_to(work_directory / "alone")
        )
        assert all(
            np.array_equal(value, distributed_arrays[key]) for key, value in np.load(file).items()
        )
    assert len(files) == 3
