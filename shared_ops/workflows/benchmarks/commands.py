"""Time the other commands, each on one input and on one `SCALE_FACTOR` times as large."""

import shutil
from collections.abc import Iterator

from shared_ops.io import layout
from shared_ops.workflows.benchmarks.context import BenchmarkContext
from shared_ops.workflows.benchmarks.inputs import CROP_COUNT, SCALE_FACTOR
from shared_ops.workflows.benchmarks.timing import Cost
from shared_ops.workflows.experiments.run import EXPERIMENTS
from shared_ops.workflows.segment import segment

_STEP_COUNT = 20


def benchmark_commands(context: BenchmarkContext) -> Iterator[Cost]:
    for scale in (1, SCALE_FACTOR):
        yield from _time_ct_commands(context, scale)
        yield from _time_mri_commands(context, scale) if context.inputs.head else ()
    yield context.time_command("demo", "")
    yield context.time_command("pack", "5 bundles")
    for name in EXPERIMENTS:
        yield context.time_command(f"experiment {name}", "smoke", "--smoke", "--no-track")


def _time_ct_commands(context: BenchmarkContext, scale: int) -> Iterator[Cost]:
    inputs = context.inputs
    results = context.create_empty_directory()
    size = f"{scale} CT"
    segment(inputs.write_cohort(scale), results, device=str(inputs.device))
    ground_truth = shutil.copytree(results, context.create_empty_directory() / "truth")
    yield context.time_command("score", size, results, ground_truth)
    # `measure` skips a result whose files are all current.
    for preview in results.glob(f"*/{layout.PREVIEW_FILE}"):
        preview.unlink()
    yield context.time_command("measure", size, output_directory=results)
    fixed = inputs.write_cohort(1) / "0000.nii.gz" if scale == 1 else inputs.thin_slice_scan
    moving = inputs.write_studies(1) / "0" / "noncontrast.nii.gz"
    yield context.time_command("register", f"onto {scale} times the slices", fixed, moving)
    steps = ("--steps", _STEP_COUNT, "--no-track")
    size = f"{2 * scale} studies, {_STEP_COUNT} steps"
    yield context.time_command("adapt abdomen", size, inputs.write_studies(2 * scale), *steps)


def _time_mri_commands(context: BenchmarkContext, scale: int) -> Iterator[Cost]:
    inputs = context.inputs
    count = CROP_COUNT * scale
    heads = inputs.write_cohort(scale, inputs.head)
    yield context.time_command("hippocampus", f"{scale} T1", heads)
    source = inputs.write_labelled_crops(count)
    site = inputs.write_labelled_crops(count, noise=0.05)
    yield context.time_command("shift", f"{2 * count} crops", source, site)
    size = f"{count} crops, {_STEP_COUNT} steps"
    steps = ("--steps", _STEP_COUNT, "--no-track")
    yield context.time_command("train", size, source, *steps)
    yield context.time_command("adapt hippocampus", size, site, "--source", source, *steps)
