"""Event handlers for checkpoints, bundle export, MLflow and console output."""

from shared_ops.handlers.checkpoint import CheckpointHandler
from shared_ops.handlers.console import MetricsPrinter, ProgressHandler
from shared_ops.handlers.mlflow_handler import MlflowHandler
from shared_ops.handlers.run_directory import RunDirectory

__all__ = [
    "CheckpointHandler",
    "MetricsPrinter",
    "MlflowHandler",
    "ProgressHandler",
    "RunDirectory",
]
