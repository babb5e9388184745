"""Time the forward passes of other systems' networks."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from monai.bundle import ConfigParser

from shared_ops.baselines import layouts
from shared_ops.bundling.bundle import read_config
from shared_ops.bundling.shipped import ABDOMEN, COARSE
from shared_ops.images.geometry import Grid
from shared_ops.images.regions import find_padded_box
from shared_ops.workflows.benchmarks.context import BenchmarkContext
from shared_ops.workflows.benchmarks.timing import Cost


def _get_organ_grid(context: BenchmarkContext, margin_mm: float) -> Grid:
    grid = context.inputs.scan.grid
    margins = (margin_mm / grid.spacing).round().astype(int).tolist()
    return grid.crop(find_padded_box(torch.from_numpy(context.inputs.labels), margins))


def time_sliding_window(
    context: BenchmarkContext, name: str, layout: layouts.NnUnetLayout, model_count: int
) -> Iterator[Cost]:
    """Yield the time of one window multiplied by the window count: whole scan, then cropped."""
    shape = (1, *layout.patch_size[::-1])
    device = context.inputs.device
    seconds = layouts.measure_window_seconds(layout.build_network(), shape, device, context.repeats)
    grids = {
        "": context.inputs.scan.grid,
        ", cropped": _get_organ_grid(context, layouts.SUBSET_MARGIN_MM),
    }
    for suffix, grid in grids.items():
        window_count = model_count * layout.count_windows(grid)
        yield Cost(name + suffix, f"{window_count} windows", window_count * seconds)


def time_paper_networks(context: BenchmarkContext) -> Iterator[Cost]:
    context = replace(context, repeats=1)
    yield from time_sliding_window(
        context, "TotalSegmentator's 1.5 mm networks", layouts.FINE, layouts.FINE_MODEL_COUNT
    )
    coarse = read_config(COARSE, "paper")
    refiner = read_config(ABDOMEN, "paper")
    step_fraction = 1 - coarse["coarse_inferer"]["overlap"]
    refinement = refiner["refinement"]
    window_count = layouts.count_sliding_windows(
        _get_organ_grid(context, 0), coarse["spacing"][0], coarse["patch_size"], step_fraction
    )
    passes = {
        "coarse": (coarse, 1, window_count),
        "refiner": (refiner, 2, refinement["patches"] * len(refiner["labels"])),
    }
    stages = {}
    for name, (config, channels, count) in passes.items():
        network = ConfigParser(config).get_parsed_content(f"{name}_network")
        shape = (channels, *config["patch_size"])
        stages[name] = count * layouts.measure_window_seconds(
            network, shape, context.inputs.device, 1
        )
    size = f"{sum(count for *_, count in passes.values())} windows"
    yield Cost("The networks of paper.json, cropped", size, sum(stages.values()), stages=stages)
