from mlflow import MlflowClient

from shared_ops import __version__
from shared_ops.bundling import Bundle
from shared_ops.utils.files import compute_file_hash
from tests.ecosystem.pages import (
    SHORT_TRAINING,
    find_free_port,
    read_code_blocks,
    run_script,
    run_server,
)
from tests.helpers import BUNDLES


def test_the_server_receives_metrics_artifacts_nested_stages_and_resumed_runs(
    work_directory, crops
):
    (work_directory / "bundles").symlink_to(BUNDLES)
    port = find_free_port()
    replacements = {"5000": port, " scans ": f" {crops}/images/s7.nii ", "--steps 600": "--steps 2"}
    server_script, usage_script = read_code_blocks(
        "mlflow.md", DATA=crops, **replacements, **SHORT_TRAINING
    )
    with run_server(server_script, work_directory, f"http://127.0.0.1:{port}/health"):
        run_script(usage_script, work_directory)
        run_script(usage_script.replace("--epochs 1", "--resume true --epochs 2"), work_directory)
        client = MlflowClient(f"http://127.0.0.1:{port}")

        def search_runs(name):
            return client.search_runs([client.get_experiment_by_name(name).experiment_id])

        (training,) = search_runs("unet_retrain")
        run_id = training.info.run_id
        assert [point.step for point in client.get_metric_history(run_id, "train_loss")] == [2, 4]
        assert "val_dice/anterior" in training.data.metrics
        assert training.data.tags["shiftseg"] == __version__
        assert training.data.params["seed"] == "0"
        stored = {file.path for file in client.list_artifacts(run_id)}
        assert stored == {"config.json", "bundle"}
        bundles = (
            client.download_artifacts(run_id, "bundle", str(work_directory)),
            work_directory / "run",
        )
        assert len({compute_file_hash(Bundle(root).weights_path) for root in bundles}) == 1

        adaptation = search_runs("adapt_hippocampus")
        parents = [run.data.tags.get("mlflow.parentRunId") for run in adaptation]
        parent = adaptation[parents.index(None)]
        assert sorted(parents, key=bool) == [None, parent.info.run_id, parent.info.run_id]
        assert "after/source_dice" in parent.data.metrics
        assert {run.info.status for run in [training, *adaptation]} == {"FINISHED"}
    assert not list(work_directory.rglob("mlruns.db"))
