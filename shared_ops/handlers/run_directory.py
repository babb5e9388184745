"""The output directory of a training run."""

from pathlib import Path

from shared_ops.bundling.overrides import parse_bool
from shared_ops.handlers.mlflow_run import MlflowRun
from shared_ops.utils.errors import UsageError


class RunDirectory:
    """The paths of a run, and its role in a workflow.

    Args:
        title: the run's name as a stage of a workflow; empty for a standalone run.
        parent_run: the workflow's MLflow run.

    Raises:
        UsageError: the run would overwrite a bundle or an earlier run, or has no checkpoint to
            `resume` from.
    """

    def __init__(
        self,
        output_dir: str,
        bundle_root: str | Path,
        resume: bool | str,
        title: str = "",
        parent_run: MlflowRun | None = None,
    ) -> None:
        self.path = Path(str(output_dir)).resolve()
        self.template = Path(bundle_root).resolve()
        self.bundle = self.path / "bundle"
        self.checkpoint = self.path / "checkpoint.pt"
        self.cache = self.path / "cache"
        self.resume = parse_bool(resume)
        self.title = title
        self.parent_run = parent_run
        if self.path.is_relative_to(self.template) or self.template.is_relative_to(self.bundle):
            raise UsageError(f"{output_dir}: output_dir would write into the bundle being run")
        if self.resume and not self.checkpoint.is_file():
            raise UsageError(f"{self.checkpoint}: no checkpoint to resume from")
        if not self.resume and (self.checkpoint.exists() or self.bundle.exists()):
            raise UsageError(
                f"{output_dir}: holds an earlier run; pass --resume true or another --output_dir"
            )
