"""Time `shiftseg abdomen` against the baseline, and on larger inputs."""

import time
from collections.abc import Iterator
from dataclasses import replace

import torch

from shared_ops.baselines import layouts
from shared_ops.bundling import Bundle
from shared_ops.inferers.scans import segment_scan
from shared_ops.runtime.device import FLOAT32_VARIABLE, get_fastest_dtype
from shared_ops.workflows.benchmarks.context import BenchmarkContext
from shared_ops.workflows.benchmarks.inputs import SCALE_FACTOR
from shared_ops.workflows.benchmarks.networks import time_sliding_window
from shared_ops.workflows.benchmarks.timing import Cost, select_median_cost


def benchmark_headline(context: BenchmarkContext) -> Iterator[Cost]:
    """Time the whole command, with start-up and I/O, against the baseline's network alone."""
    inputs = context.inputs
    baseline, cropped = time_sliding_window(
        context, "TotalSegmentator's 3 mm network", layouts.FAST, 1
    )
    yield replace(baseline, note="the baseline")
    yield cropped

    def add_baseline_ratio(cost: Cost) -> Cost:
        return replace(cost, note=f"1/{baseline.seconds / cost.seconds:.1f} of the baseline")

    precisions: dict[str, dict[str, str]] = {"": {}}
    if get_fastest_dtype(inputs.device) != torch.float32:
        precisions[", float32"] = {FLOAT32_VARIABLE: "1"}
    for suffix, environment in precisions.items():
        single, cohort = (
            select_median_cost(
                context.time_abdomen(size + suffix, scans, environment)
                for _ in range(context.repeats)
            )
            for size, scans in (
                ("1 scan", inputs.write_cohort(1)),
                (f"{SCALE_FACTOR} scans", inputs.write_cohort(SCALE_FACTOR)),
            )
        )
        yield add_baseline_ratio(single)
        yield cohort
        marginal_seconds = (cohort.seconds - single.seconds) / (SCALE_FACTOR - 1)
        yield add_baseline_ratio(Cost(single.name, f"each further scan{suffix}", marginal_seconds))
    yield add_baseline_ratio(_time_in_memory(context))


def _time_in_memory(context: BenchmarkContext) -> Cost:
    model = Bundle(context.bundle, device=context.inputs.device)
    costs = []
    for _ in range(context.repeats + 1):
        start_time = time.perf_counter()
        segment_scan(model, context.inputs.scan)
        costs.append(Cost("Array to labels, warm", "1 scan", time.perf_counter() - start_time))
    return select_median_cost(costs[1:])


def benchmark_scale(context: BenchmarkContext) -> Iterator[Cost]:
    """Time the command on scans with more slices, and on larger cohorts."""
    inputs = context.inputs
    yield context.time_abdomen("1 scan", inputs.write_cohort(1))
    yield context.time_abdomen(f"{SCALE_FACTOR} times the slices", inputs.thin_slice_scan)
    yield context.time_abdomen("as many, of a whole body", inputs.whole_body_scan)
    yield context.time_abdomen(f"{SCALE_FACTOR} scans", inputs.write_cohort(SCALE_FACTOR))
    yield context.time_abdomen(f"{SCALE_FACTOR} as DICOM", inputs.write_dicom(SCALE_FACTOR))
    yield context.time_abdomen(f"{SCALE_FACTOR**2} scans", inputs.write_cohort(SCALE_FACTOR**2))
