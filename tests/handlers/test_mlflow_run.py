import shutil
from pathlib import Path

import pytest
from PIL import Image

from shared_ops.handlers.mlflow_privacy import PATIENT_DATA_SWITCH
from shared_ops.handlers.mlflow_run import MlflowRun
from shared_ops.handlers.mlflow_store import DATABASE, build_database_uri

IMAGE = Image.new("L", (4, 4))
CONFIG = {
    "seed": 3,
    "rate": "$@seed / 2",
    "dataset_dir": "DOE_JANE",
    "datalist": [{"image": "DOE_JANE.nii"}],
    "from": Path("DOE_JANE"),
    "train": {"dataset": {"data": "$glob.glob('DOE_JANE/*')", "files": ["scans/DOE_JANE.nii"]}},
}


@pytest.fixture(scope="module")
def stored_run(tmp_path_factory):
    """A run's directory and id. Creating a database takes seconds, so the tests copy this one."""
    directory = tmp_path_factory.mktemp("stored") / "run?1 #%41"
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("MLFLOW_TRACKING_URI", raising=False)
        run = MlflowRun("training", directory, CONFIG)
    run.log_image(IMAGE, "first.png")
    return directory, run.run_id


@pytest.fixture
def copied_run(stored_run, tmp_path, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    return shutil.copytree(stored_run[0], tmp_path / "moved?2 #%"), stored_run[1]


def list_artifacts(run):
    return {file.path for file in run.client.list_artifacts(run.run_id)}


def test_the_store_lies_inside_a_directory_with_uri_characters(stored_run):
    directory, _ = stored_run
    assert list(directory.parent.iterdir()) == [directory]
    assert {path.name for path in directory.iterdir()} == {DATABASE, "mlartifacts"}


def test_a_moved_run_continues_at_its_new_path(stored_run, copied_run):
    directory, run_id = copied_run
    run = MlflowRun("training", directory, CONFIG, run_id)
    run.log_image(IMAGE, "second.png")
    assert run.run_id == run_id
    assert list_artifacts(run) == {"config.json", "first.png", "second.png"}
    assert list_artifacts(MlflowRun("training", directory, CONFIG)) == {"config.json"}
    assert not list(stored_run[0].rglob("second.png"))


def test_a_deleted_experiment_stays_deleted_and_gets_a_successor(copied_run):
    directory, run_id = copied_run
    first = MlflowRun("training", directory, CONFIG, run_id)
    first.client.delete_experiment(first.experiment)
    second = MlflowRun("training", directory, CONFIG, run_id)
    assert second.client.get_experiment(second.experiment).name == "training_2"
    assert MlflowRun("training", directory, CONFIG, second.run_id).run_id == second.run_id


@pytest.mark.parametrize("is_allowed", [False, True])
def test_another_store_gets_patient_data_only_on_request(
    copied_run, tmp_path, monkeypatch, is_allowed
):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", build_database_uri(copied_run[0] / DATABASE))
    monkeypatch.setenv(PATIENT_DATA_SWITCH, str(int(is_allowed)))
    parent = MlflowRun("shared", tmp_path / "work", CONFIG)
    run = MlflowRun("stage", tmp_path / "work" / "stage", CONFIG, parent=parent)
    run.log_image(IMAGE, "batch.png")
    parameters = run.client.get_run(run.run_id).data.params
    config_path = Path(run.client.download_artifacts(run.run_id, "config.json", str(tmp_path)))
    assert ("batch.png" in list_artifacts(run)) == is_allowed
    assert ("DOE_JANE" in str(parameters) + config_path.read_text()) == is_allowed
    assert (parameters["seed"], parameters["rate"]) == ("3", "$@seed / 2")
