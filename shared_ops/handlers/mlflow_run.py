"""One MLflow run, in the default store or an external one."""

import json
import logging
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import monai
import torch
from PIL import Image

from shared_ops import __version__
from shared_ops.handlers.mlflow_privacy import is_patient_data_allowed, redact_paths
from shared_ops.handlers.mlflow_store import (
    ARTIFACTS,
    DATABASE,
    build_database_uri,
    get_database_path,
    relocate_artifacts,
)
from shared_ops.io.code_hash import hash_all_code
from shared_ops.utils.errors import UsageError

_MAX_PARAMETER_CHARACTERS = 6000


class MlflowRun:
    """Reopens the run `run_id` if the store has it, and otherwise creates one with `config`.

    Images and paths go only to the default store, unless `is_patient_data_allowed`.

    Args:
        uri: by default `MLFLOW_TRACKING_URI`, or else `mlruns.db` in `directory`.
        parent: the run to nest under, whose store and experiment are then used.

    Raises:
        UsageError: the tracking URI cannot be used.
    """

    def __init__(
        self,
        experiment: str,
        directory: Path,
        config: Mapping[str, Any],
        run_id: str | None = None,
        uri: str | None = None,
        parent: "MlflowRun | None" = None,
    ) -> None:
        # MLflow sends usage telemetry by default.
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        from mlflow import MlflowClient, MlflowException

        logging.getLogger("mlflow.store").setLevel(logging.WARNING)
        directory.mkdir(parents=True, exist_ok=True)
        database = directory.resolve() / DATABASE
        default_uri = os.environ.get("MLFLOW_TRACKING_URI") or build_database_uri(database)
        self.uri: str = parent.uri if parent else uri or default_uri
        is_default_store = get_database_path(self.uri) == database
        # The directory of the default store; None for any other store.
        self.local_directory: Path | None = (
            parent.local_directory if parent else database.parent if is_default_store else None
        )
        self.allows_patient_data = bool(self.local_directory) or is_patient_data_allowed()
        try:
            self.client = MlflowClient(self.uri)
            if is_default_store and not parent:
                relocate_artifacts(database)
            self.experiment: str = (
                parent.experiment if parent else self._open_experiment(experiment)
            )
        except MlflowException as error:
            cause = re.sub(r"//[^/\s]*@", "//", error.message)
            raise UsageError(f"MLflow cannot record to its tracking URI: {cause}") from error
        query = f"attributes.run_id = '{run_id}'"
        if not (run_id and self.client.search_runs([self.experiment], query)):
            run_id = self._create_run(directory.name, config, parent)
        self.run_id: str = run_id
        self.client.update_run(self.run_id, "RUNNING")

    def _open_experiment(self, name: str) -> str:
        """A deleted experiment keeps its name, and restoring it would restore its runs too."""
        for number in count(1):
            numbered_name = name if number == 1 else f"{name}_{number}"
            if not (experiment := self.client.get_experiment_by_name(numbered_name)):
                break
            if experiment.lifecycle_stage == "active":
                return experiment.experiment_id
        # Without a server, MLflow would put artifacts into the working directory.
        database = get_database_path(self.uri)
        location = database.with_name(ARTIFACTS).as_uri() if database else None
        return self.client.create_experiment(numbered_name, location)

    def _create_run(self, name: str, config: Mapping[str, Any], parent: "MlflowRun | None") -> str:
        from mlflow.entities import Param

        tags = {"shiftseg": __version__, "code_sha256": hash_all_code()}
        tags |= {"monai": monai.__version__, "torch": str(torch.__version__)}
        tags |= {"mlflow.parentRunId": parent.run_id} if parent else {}
        run_id = self.client.create_run(self.experiment, tags=tags, run_name=name).info.run_id
        # The URI may hold a password.
        logged_config = {
            key: value for key, value in config.items() if key not in ("_meta_", "tracking_uri")
        }
        logged_config = logged_config if self.allows_patient_data else redact_paths(logged_config)
        parameters = [Param(key, str(value)) for key, value in logged_config.items()]
        parameters = [item for item in parameters if len(item.value) <= _MAX_PARAMETER_CHARACTERS]
        self.client.log_batch(run_id, params=parameters)
        with self._stage_artifacts(run_id) as directory:
            (directory / "config.json").write_text(json.dumps(logged_config, indent=2, default=str))
        return str(run_id)

    @contextmanager
    def _stage_artifacts(self, run_id: str) -> Iterator[Path]:
        """Yield a directory whose files become artifacts of the run."""
        if self.local_directory:
            # MLflow's client would keep a moved run's old location for the life of the process.
            directory = self.local_directory / ARTIFACTS / run_id / "artifacts"
            directory.mkdir(parents=True, exist_ok=True)
            yield directory
            return
        with tempfile.TemporaryDirectory() as temporary_directory:
            yield Path(temporary_directory)
            self.client.log_artifacts(run_id, temporary_directory)

    def log_metrics(self, metrics: Mapping[str, float], step: int = 0) -> None:
        from mlflow.entities import Metric

        timestamp_ms = int(time.time() * 1000)
        sanitized = {re.sub(r"[^\w/ .-]", "_", name): value for name, value in metrics.items()}
        self.client.log_batch(
            self.run_id, metrics=[Metric(*item, timestamp_ms, step) for item in sanitized.items()]
        )

    def log_bundle(self, bundle: Path) -> None:
        with self._stage_artifacts(self.run_id) as directory:
            shutil.copytree(bundle, directory / "bundle", dirs_exist_ok=True)

    def log_artifacts(self, paths: Iterable[Path]) -> None:
        with self._stage_artifacts(self.run_id) as directory:
            for path in paths:
                shutil.copyfile(path, directory / path.name)

    def log_image(self, image: Image.Image, artifact_path: str) -> None:
        """Log an image of a scan, if the store is allowed to contain patient data."""
        if self.allows_patient_data:
            with self._stage_artifacts(self.run_id) as directory:
                (directory / artifact_path).parent.mkdir(parents=True, exist_ok=True)
                image.save(directory / artifact_path)

    def log_results(
        self, metrics: Mapping[str, float], images: Iterable[Image.Image], bundle: Path
    ) -> None:
        """Log a workflow's results. Images are numbered, since their titles can name patients."""
        self.log_metrics(metrics)
        for number, image in enumerate(images, start=1):
            self.log_image(image, f"pictures/{number}.png")
        self.log_bundle(bundle)

    def end_run(self, error: BaseException | None = None) -> None:
        failure_status = "FAILED" if isinstance(error, Exception) else "KILLED"
        self.client.set_terminated(self.run_id, failure_status if error else "FINISHED")
