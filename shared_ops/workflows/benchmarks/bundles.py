"""Time each bundle's training and inference through `python -m monai.bundle run`."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from shared_ops.bundling.shipped import ALL
from shared_ops.bundling.weights import read_tensors
from shared_ops.workflows.benchmarks.context import BenchmarkContext
from shared_ops.workflows.benchmarks.inputs import CROP_COUNT, SCALE_FACTOR
from shared_ops.workflows.benchmarks.timing import Cost

_STEP_COUNT = 10


def benchmark_bundles(context: BenchmarkContext) -> Iterator[Cost]:
    inputs = context.inputs
    for bundle in ALL:
        if not (data := inputs.write_training_data(bundle)):
            continue
        is_ct = data == inputs.labelled_ct
        for scale in (1, SCALE_FACTOR):
            yield _time_training(context, bundle, data, scale * _STEP_COUNT)
        for scale in (1, SCALE_FACTOR):
            count = scale if is_ct else scale * CROP_COUNT
            scans = inputs.write_cohort(count, None if is_ct else inputs.crop[0])
            name = f"{bundle.name} inference"
            size = f"{count} {'CT' if is_ct else 'crops'}"
            yield context.time_config(name, size, bundle, ["inference"], dataset_dir=scans)[0]


def _time_training(context: BenchmarkContext, bundle: Path, data: Path, steps: int) -> Cost:
    """The stage `training` ends with one validation."""
    name = f"{bundle.name} training"
    settings = {"dataset_dir": data, "epochs": 1, "steps_per_epoch": steps, "track": False}
    cost, directory = context.time_config(name, f"{steps} steps", bundle, ["train"], **settings)
    seconds = read_tensors(directory / "checkpoint.pt")["trainer"]["seconds"]
    return replace(cost, stages={**cost.stages, "training": seconds})
