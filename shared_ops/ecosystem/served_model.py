"""A bundle that MONAI Label serves: inference, and versions fine-tuned on corrections."""

import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch

from shared_ops.bundling import Bundle
from shared_ops.ecosystem.slicer_labels import (
    convert_to_model_ids,
    format_label_names,
    read_submitted_mask,
)
from shared_ops.io import layout
from shared_ops.io.nifti import write_labels
from shared_ops.io.reader import get_source_signature, read_volume
from shared_ops.io.tables import read_table
from shared_ops.registration.head import SIDES
from shared_ops.runtime.device import choose_device
from shared_ops.utils.errors import UsageError, unwrap_user_errors
from shared_ops.utils.files import compute_file_hash
from shared_ops.utils.image_errors import ImageError
from shared_ops.utils.types import Case
from shared_ops.workflows.corrections import FineTuningResult, fine_tune_on_corrections

_REPORT_FIELDS = ["structures", "sides", "flags"]


@dataclass(frozen=True)
class Submission:
    """The paths of a scan and its submitted mask, and the `params` that the client sent."""

    image: str
    label: str
    metadata: Mapping[str, Any]


class ServedModel:
    """Serves the bundle at `root`, or its latest fine-tuned version in `model_directory`."""

    def __init__(self, root: str | Path, model_directory: Path) -> None:
        self.initial_bundle = Bundle(root)
        self.name = self.initial_bundle.metadata["name"]
        self.stage = self.initial_bundle.metadata.get("stage")
        # The hash separates versions that were fine-tuned from other initial weights.
        self.version_directory = (
            model_directory
            / f"{self.name}_{compute_file_hash(self.initial_bundle.weights_path)[:8]}"
        )

    @property
    def is_trainable(self) -> bool:
        return self.stage == "unet" or "refiner_network" in self.initial_bundle.config

    @property
    def labels(self) -> dict[str, int]:
        """The id of each name that a result can have; a crop shares a head's left-side ids."""
        if "domains" in self.initial_bundle.config:
            return {name: index for index, name in enumerate(self.initial_bundle.config["domains"])}
        ids = {name: label_id for label_id, name in self.initial_bundle.names.items()}
        if self.stage != "unet":
            return ids
        head_names = [f"{side}_{name}" for side in SIDES for name in ids]
        return ids | {name: label_id for label_id, name in enumerate(head_names, start=1)}

    @property
    def versions(self) -> list[Path]:
        """The oldest first; the last one is served."""
        return [self.initial_bundle.root, *sorted(self.version_directory.glob("[0-9]" * 4))]

    def open_latest(self, device: str, **overrides: Any) -> Bundle:
        """Open the served version; its network is cached across calls."""
        root = self.versions[-1]
        torch_device = choose_device(device)
        network = _load_network(root, get_source_signature(Bundle(root).weights_path), torch_device)
        return Bundle(root, device=torch_device, network=network, **overrides)

    def infer(
        self, image: str, device: str, target_domain: str | None
    ) -> tuple[Path | None, dict[str, Any]]:
        """Return any output image, as a temporary file for the caller to delete, and the
        fields.

        Args:
            target_domain: for a generator, the domain to translate into.

        Raises:
            UsageError: `target_domain` is invalid, or the model rejects the scan.
        """
        if target_domain is not None and (
            self.stage != "generator" or target_domain not in self.labels
        ):
            raise UsageError(f"{self.name} cannot translate into the domain {target_domain}")
        with unwrap_user_errors(), tempfile.TemporaryDirectory() as output_directory:
            paths = {"dataset_dir": [Path(image)], "output_dir": Path(output_directory)}
            engine = self.open_latest(device, into=target_domain, **paths).get("evaluator")
            engine.run()
            if len(engine.results) != 1:
                raise UsageError(
                    "; ".join(engine.failures.values()) or f"{image}: must hold exactly one scan"
                )
            (result,) = engine.results.values()
            if self.stage == "classifier":
                return None, _read_domain_scores(result)
            if self.stage == "generator":
                return _copy_to_temporary_file(result), {}
            report = layout.read_report(result) or {}
            fields = {key: report[key] for key in _REPORT_FIELDS if key in report}
            ids_by_name = {row["structure"]: row["label"] for row in report["structures"]}
            fields["label_names"] = format_label_names(ids_by_name)
            return _copy_to_temporary_file(result / layout.get_mask_filename(result.name)), fields

    def fine_tune(self, submissions: Sequence[Submission], **options: Any) -> FineTuningResult:
        """Fine-tune the original weights on `submissions`; a better result is the next version.

        Starting from the served version would accumulate each round's loss on other scans.

        Args:
            options: passed to `fine_tune_on_corrections`.
        """
        versions = self.versions
        number = int(versions[-1].name) + 1 if len(versions) > 1 else 1
        cases = []
        unused = {}
        with tempfile.TemporaryDirectory() as directory:
            for index, submission in enumerate(submissions):
                try:
                    cases.append(self._write_case(submission, Path(directory, str(index))))
                except ImageError as error:
                    unused[submission.image] = str(error)
            target = self.version_directory / f"{number:04}"
            return fine_tune_on_corrections(
                cases,
                self.initial_bundle.root,
                target,
                current=versions[-1],
                unused=unused,
                **options,
            )

    def _write_case(self, submission: Submission, directory: Path) -> Case:
        """Write the mask with this model's ids, in the axis order of its scan."""
        scan = read_volume(submission.image)
        mask, segment_names = read_submitted_mask(Path(submission.label), submission.metadata, scan)
        if segment_names is not None:
            mask = convert_to_model_ids(mask, segment_names, self.labels)
        directory.mkdir()
        # Error messages name this file, so it keeps the submitted file's stem.
        path = directory / f"{Path(submission.label).name.removesuffix('.nii.gz')}.nii.gz"
        write_labels(mask.array, scan, path)
        return {"image": submission.image, "label": str(path)}


@lru_cache(maxsize=8)
def _load_network(root: Path, weights_signature: str, device: torch.device) -> torch.nn.Module:
    """`weights_signature` invalidates the cache when the weights at `root` are replaced."""
    return Bundle(root, device=device).get("network")


def _copy_to_temporary_file(file: Path) -> Path:
    with tempfile.NamedTemporaryFile(suffix=".nii.gz", delete=False) as copy:
        return Path(shutil.copyfile(file, copy.name))


def _read_domain_scores(table: Path) -> dict[str, Any]:
    scores = {row["domain"]: float(row["probability"]) for row in read_table(table)}
    return {"scores": scores, "domain": max(scores, key=scores.__getitem__)}
