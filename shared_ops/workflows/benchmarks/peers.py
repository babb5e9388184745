"""Time nnU-Net, elastix and the papers' networks against shiftseg on the same inputs."""

import json
import math
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from ignite.engine import Events

from shared_ops.baselines import run_elastix, run_nnunet
from shared_ops.bundling import Bundle
from shared_ops.bundling.bundle import read_config
from shared_ops.bundling.shipped import ABDOMEN, ALL
from shared_ops.io.files import FIRST_CHANNEL
from shared_ops.io.reader import read_labels, read_labels_like
from shared_ops.metrics.overlap import compute_dice, compute_mean_or_zero
from shared_ops.training.runner import build_train_config, make_config_parser
from shared_ops.utils.files import read_json
from shared_ops.workflows.benchmarks.context import BenchmarkContext
from shared_ops.workflows.benchmarks.networks import time_paper_networks
from shared_ops.workflows.benchmarks.timing import Cost, run_timed
from shared_ops.workflows.register import WARPED_LABELS_FILE

# The first step is the warm-up.
_STEP_COUNT = 3


def benchmark_peers(context: BenchmarkContext) -> Iterator[Cost]:
    yield from time_paper_networks(context)
    for bundle in ALL:
        if data := context.inputs.write_training_data(bundle):
            yield _time_training_step(context, bundle, data)
            yield _time_training_step(context, bundle, data, "paper")
    if context.peers_python:
        yield from _time_nnunet(context, context.peers_python)
        yield from _time_elastix(context, context.peers_python)


def _time_training_step(
    context: BenchmarkContext, bundle: Path, data: Path, overlay: str | None = None
) -> Cost:
    """Time the fastest training step, including its augmentation."""
    inputs = context.inputs
    end_times = []
    settings = read_config(bundle, overlay) if overlay else {}
    settings |= {
        "bundle_root": bundle,
        "dataset_dir": data,
        "output_dir": context.create_empty_directory(),
    }
    settings |= {"device": inputs.device, "epochs": 1, "steps_per_epoch": _STEP_COUNT}
    config = build_train_config(bundle, settings | {"train#handlers": []})
    trainer = make_config_parser(config).get_parsed_content("train#trainer")

    @trainer.on(Events.ITERATION_COMPLETED)
    def record_end_time() -> None:
        # Reading the loss synchronises with the GPU.
        trainer.state.output["loss"].item()
        end_times.append(time.perf_counter())

    trainer.run()
    name = f"{bundle.name}{f' with {overlay}.json' if overlay else ''}"
    voxel_count = math.prod(trainer.state.batch["image"][:, 0].shape)
    return Cost(name, f"a step of {voxel_count:,} voxels", float(np.diff(end_times).min()))


def _time_nnunet(context: BenchmarkContext, python: Path) -> Iterator[Cost]:
    data = context.inputs.labelled_ct
    directory = context.create_empty_directory()
    device = context.inputs.device.type
    cases = read_json(data / "split.json")["training"]
    raw_directory = directory / "raw" / "Dataset001_CT"
    for number, case in enumerate(cases):
        names = {"image": f"imagesTr/{number}{FIRST_CHANNEL}", "label": f"labelsTr/{number}"}
        for key, name in names.items():
            (raw_directory / name).parent.mkdir(parents=True, exist_ok=True)
            (raw_directory / f"{name}.nii.gz").hardlink_to(data / case[key])
    metadata = {"channel_names": {"0": "CT"}, "numTraining": len(cases), "file_ending": ".nii.gz"}
    ids_by_name = {name: label_id for label_id, name in Bundle(ABDOMEN).names.items()}
    metadata["labels"] = {"background": 0} | ids_by_name
    (raw_directory / "dataset.json").write_text(json.dumps(metadata))
    subdirectories = ("raw", "preprocessed", "results")
    environment = {f"nnUNet_{name}": str(directory / name) for name in subdirectories}
    environment["nnUNet_compile"] = "f"
    script = [python, "-P", run_nnunet.__file__, device, _STEP_COUNT]
    _, (*_, seconds, voxel_count) = run_timed("nnU-Net", "", script, None, environment)
    yield Cost("nnU-Net 3d_fullres", f"a step of {int(voxel_count):,} voxels", float(seconds))
    scans = raw_directory / "imagesTr"
    size = f"{len(cases)} reduced scans"
    command = [python.with_name("nnUNetv2_predict"), "-i", scans, "-o", directory / "out", "-d", 1]
    command += ["-c", "3d_fullres", "-f", "all", "-device", device]
    command += ["--disable_tta", "-step_size", 0.8, "-npp", 0, "-nps", 0]
    yield run_timed("nnUNetv2_predict, without mirroring", size, command, None, environment)[0]
    yield context.time_abdomen(size, scans)


def _time_elastix(context: BenchmarkContext, python: Path) -> Iterator[Cost]:
    study = context.inputs.write_studies(1) / "0"
    size = "a simulated pair"
    names = ("noncontrast", "contrast", "contrast_labels", "noncontrast_labels")
    fixed, moving, labels, ground_truth_path = (study / f"{name}.nii.gz" for name in names)
    elastix_directory = context.create_empty_directory()
    shiftseg_directory = context.create_empty_directory()
    ground_truth = read_labels(ground_truth_path)
    script = [python, "-P", run_elastix.__file__, fixed, moving, labels, elastix_directory]
    costs = {
        elastix_directory: run_timed("elastix", size, script)[0],
        shiftseg_directory: context.time_command(
            "register", size, fixed, moving, "--labels", labels, output_directory=shiftseg_directory
        ),
    }
    for output_directory, cost in costs.items():
        warped = read_labels_like(output_directory / WARPED_LABELS_FILE, ground_truth).array
        dice_scores = compute_dice(warped, ground_truth.array, int(ground_truth.array.max()))
        yield replace(cost, note=f"Dice {compute_mean_or_zero(dice_scores):.3f}")
