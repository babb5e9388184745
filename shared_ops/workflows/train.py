"""Train a bundle for other organs or another modality."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shared_ops import ranks
from shared_ops.bundling import Bundle
from shared_ops.bundling.bundle import NAMED_WEIGHTS, read_segment_codes
from shared_ops.bundling.export import rewrite_bundle
from shared_ops.datasets.labelled_dataset import LabelledDataset, read_labelled_dataset
from shared_ops.images.label_names import match_label_names
from shared_ops.io import layout
from shared_ops.io.cache_keys import choose_training_directory, mark_training_completed
from shared_ops.io.dicom.segment_codes import SegmentCodes
from shared_ops.runtime.device import choose_device
from shared_ops.training.fingerprint import compute_fingerprint
from shared_ops.training.plans import Settings, derive_training_plan
from shared_ops.training.runner import FINE_TUNING, make_epoch_settings, start_tracking_run
from shared_ops.training.stages import run_training_plan
from shared_ops.utils.errors import UsageError, unwrap_user_errors

STEPS = 4000
FINE_TUNING_STEPS = 1000


@dataclass(frozen=True)
class TrainingResult:
    """The `bundle`, the `work` directory of its stages, and its mean validation Dice."""

    bundle: Path
    work: Path
    settings: Settings
    dice: float | None


def train(
    data: str | Path | LabelledDataset,
    bundle: str | Path,
    start: str | Path | None = None,
    device: str = "auto",
    steps: int | None = None,
    model: str | None = None,
    track: bool = True,
) -> TrainingResult:
    """Derive the settings from `data`, train each stage, and write the new `bundle`.

    The stages are stored in `<bundle>_work`, and a repeated call resumes them.

    Args:
        data: a Decathlon or nnU-Net data set.
        start: a bundle to fine-tune. A label keeps the trained output of its name or a synonym;
            the others are listed on stderr.
        steps: of each stage; by default 4,000, or 1,000 from `start`.
        model: "cascade" or "unet"; by default that of `start`, or the one that suits the data.
        track: record the training in MLflow.

    Raises:
        UsageError: the data, a bundle, the device or the directory cannot be used.
    """
    target = Path(bundle).resolve()
    selected_device = choose_device(device)
    work = target.with_name(f"{target.name}_work")
    steps = (FINE_TUNING_STEPS if start else STEPS) if steps is None else steps
    if steps < 1:
        raise UsageError(f"steps must be 1 or more, not {steps}")
    layout.check_writable(target)
    if target.exists() and any(target.iterdir()):
        raise UsageError(f"{target}: would be replaced; choose a new directory")
    dataset = data if isinstance(data, LabelledDataset) else read_labelled_dataset(Path(data))
    with unwrap_user_errors():
        initial_bundle = Bundle(Path(start).resolve(), device=selected_device) if start else None
        fingerprint = ranks.run_on_main_process(
            lambda: compute_fingerprint(dataset, initial_bundle.names if initial_bundle else {})
        )
        plan = derive_training_plan(fingerprint, model, initial_bundle)
        labels = list(fingerprint.names.values())
        if initial_bundle and ranks.is_main_process():
            for line in describe_label_matches(labels, initial_bundle.get("labels")):
                print(line, file=sys.stderr)
        files = [path for case in dataset.training + dataset.validation for path in case.values()]
        files += [str(initial_bundle.weights_path)] if initial_bundle else []
        files += [str(root / "configs" / "train.json") for root, _ in plan.stages.values()]
        stage_directory = choose_training_directory(work, files, [steps, str(plan)])
        common_settings = (
            make_epoch_settings(steps)
            | {"device": selected_device}
            | ({"schedule": FINE_TUNING} if initial_bundle else {})
        )
        summary = f"{', '.join(labels)} in {fingerprint.modality}"
        metadata: dict[str, Any] = {"name": target.name, "task": f"Segmentation of {summary}"}
        metadata["description"] = f"A model trained with shiftseg to segment {summary}."
        metadata["segment_codes"] = inherit_segment_codes(labels, initial_bundle)
        config = {"steps": steps, "from": start, "labels": fingerprint.names}
        with start_tracking_run("train", work, stage_directory, config, track) as run:
            trained = run_training_plan(
                plan, common_settings, dataset, initial_bundle, stage_directory, run
            )
            ranks.run_on_main_process(lambda: mark_training_completed(stage_directory))
            metadata[NAMED_WEIGHTS] = trained.hash_stages()
            ranks.run_on_main_process(
                lambda: rewrite_bundle(trained, target, plan.final_settings, metadata)
            )
            scores = trained.metadata["provenance"][[*plan.stages][-1]]["scores"]
            if run:
                run.log_results(scores, (), target)
    reported_ids = ("labels", "label_ids", "modality", "window", "spacing")
    settings = {key: trained.config[key] for key in reported_ids if trained.config.get(key)}
    return TrainingResult(target, work, settings, scores.get("val_mean_dice"))


def describe_label_matches(labels: Sequence[str], start_labels: Sequence[str]) -> list[str]:
    """Return console lines on the `labels` that are synonyms of `start_labels`, or new."""
    matches = dict(zip(labels, match_label_names(labels, start_labels), strict=True))
    synonyms = [f"{name} = {match}" for name, match in matches.items() if match not in (name, None)]
    lines = [f"Labels matched by synonym: {', '.join(synonyms)}"] if synonyms else []
    if new_labels := [name for name, match in matches.items() if not match]:
        lines.append(f"New labels, with untrained outputs: {', '.join(new_labels)}")
        if unused := [name for name in start_labels if name not in matches.values()]:
            lines.append(f"Unused labels of the starting bundle: {', '.join(unused)}")
    return lines


def inherit_segment_codes(labels: Sequence[str], start: Bundle | None) -> SegmentCodes:
    """Return the codes that `start` declares for `labels`.

    With any new label there are none: a name such as `anterior` may then mean other anatomy.
    """
    matches = match_label_names(labels, start.get("labels") if start else [])
    codes = read_segment_codes(start.root) if start and all(matches) else {}
    pairs = zip(labels, matches, strict=True)
    return {name: codes[match] for name, match in pairs if match and match in codes}
