"""CDD-GAN: adapt the hippocampus U-Net by retraining it on translated source crops."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from shared_ops.adaptation.cddgan_evaluation import SOURCE_DOMAIN, compare_on_crops
from shared_ops.adaptation.cohort_crops import extract_cohort_crops
from shared_ops.adaptation.patient_split import remove_subject_overlap
from shared_ops.adaptation.report import AdaptationReport
from shared_ops.adaptation.strategy import AdaptationRun, CaseSplit, RunDescription, TargetData
from shared_ops.bundling import Bundle
from shared_ops.bundling.bundle import read_config
from shared_ops.bundling.shipped import GENERATOR
from shared_ops.datasets.datalist import map_scans_to_subjects, read_datalist, require_all_labels
from shared_ops.datasets.domains import list_cohort
from shared_ops.inferers.scans import segment_or_empty, segment_scan
from shared_ops.inputs.discovery import Inputs
from shared_ops.inputs.redaction import find_replacements
from shared_ops.io.checks import find_present_ids
from shared_ops.io.layout import atomic_directory
from shared_ops.io.nifti import write_labels
from shared_ops.io.reader import read_volume
from shared_ops.training.runner import FINE_TUNING, make_epoch_settings, train_stage
from shared_ops.transforms import ReadScand
from shared_ops.utils.errors import UsageError
from shared_ops.utils.types import Case

SITE_NAME_PATTERN = re.compile(r"[\w-]+")
_MAX_EVALUATION_CASES = 64
# Each stage keeps its last weights, so its validation selects nothing and can be small.
_STAGE_VALIDATION_CASES = 2


class CddGanStrategy:
    """An `AdaptationStrategy` that evaluates on the validation cases of the labelled `source`.

    `sites` has the unlabelled scans by site name. See `adapt_hippocampus` for the rest.
    """

    experiment_name = "adapt_hippocampus"

    def __init__(
        self,
        initial_model: Bundle,
        sites: Mapping[str, Inputs],
        source: str | Path,
        steps: int,
        self_training: bool,
    ) -> None:
        initial_model.require_stage("unet", "unet_retrain")
        self.initial_model = initial_model
        self.steps = steps
        self.self_training = self_training
        self.train_config = read_config(initial_model.root, "train")
        self.source_training, self.source_validation = _read_source_cases(
            source, initial_model.get("labels"), self.train_config["binary"]
        )
        for site in sites:
            if not SITE_NAME_PATTERN.fullmatch(site) or site == SOURCE_DOMAIN:
                raise UsageError(
                    f"invalid site name {site!r}; use letters, digits, - and _, "
                    f"and not the reserved name {SOURCE_DOMAIN!r}"
                )
        self.cohorts = {site: list_cohort(inputs) for site, inputs in sites.items()}

    def prepare_data(self, work_directory: Path) -> TargetData:
        crops = []
        failures: dict[str, str] = {}
        for site, cohort in self.cohorts.items():
            # The output directory may be inside a site's directory.
            subjects = {p: s for p, s in cohort.items() if not p.is_relative_to(work_directory)}
            site_crops = extract_cohort_crops(
                subjects, work_directory / "crops", self.initial_model, use_network_frame=True
            )
            if not site_crops.cases:
                raise UsageError(f"site {site!r} has no usable scan; see the errors above")
            crops += [case | {"domain": site} for case in site_crops.cases]
            failures |= site_crops.failures
        paths = [path for cohort in self.cohorts.values() for path in cohort]
        return TargetData(crops, failures, find_replacements(paths))

    def split_cases(self, data: TargetData) -> CaseSplit:
        return CaseSplit(*remove_subject_overlap(data.cases, self.source_validation))

    def describe_run(self, data: TargetData, split: CaseSplit) -> RunDescription:
        source_cases = self.source_training + split.held_out
        files = [case[key] for case in source_cases for key in ("image", "label")]
        # The scans rather than their crops, which a code change invalidates.
        files += [crop["scan"] for crop in data.cases]
        subjects = [(case.get("domain"), case["subject"]) for case in split.held_out + data.cases]
        settings = [self.steps, self.train_config, subjects, self.initial_model.hash_stages()]
        parameters = {"steps": self.steps, "self_training": self.self_training}
        return RunDescription(files, settings, parameters)

    def train_model(self, run: AdaptationRun) -> Bundle:
        retrain_unet = partial(self._retrain_unet, run, self._train_generator(run))
        model = retrain_unet("retrained", self.initial_model, self.source_training)
        if self.self_training:
            cases = _generate_pseudo_labels(model, run.split.training, run.directory / "masks")
            if cases:
                repeats = max(1, round(len(self.source_training) / len(cases)))
                model = retrain_unet("self-trained", model, self.source_training + cases * repeats)
        return model

    def compare_models(self, run: AdaptationRun, adapted_model: Bundle) -> AdaptationReport:
        return compare_on_crops(run, self.initial_model, adapted_model)

    def _train_generator(self, run: AdaptationRun) -> Path:
        def remove_labels(cases: Sequence[Case]) -> list[Case]:
            return [{"image": c["image"], "domain": c.get("domain", SOURCE_DOMAIN)} for c in cases]

        datalist = {
            "training": remove_labels(self.source_training + run.split.training),
            "validation": remove_labels(run.split.held_out[:_STAGE_VALIDATION_CASES]),
        }
        settings = {"device": self.initial_model.get("device")} | make_epoch_settings(
            2 * self.steps
        )
        directory = run.directory / "generator"
        return train_stage(
            GENERATOR, directory, settings, "Generator", datalist, parent_run=run.tracking_run
        )

    def _retrain_unet(
        self, run: AdaptationRun, generator: Path, name: str, model: Bundle, cases: list[Case]
    ) -> Bundle:
        device = model.get("device")
        settings = make_epoch_settings(self.steps) | {
            "device": device,
            "initial_weights": model.weights_path,
            "schedule": FINE_TUNING,
            "generator_bundle": generator,
            "train_domains": [None, *self.cohorts],
            "use_generator": False,
        }
        datalist = {"training": cases, "validation": run.split.held_out[:_STAGE_VALIDATION_CASES]}
        directory = run.directory / name
        root = train_stage(
            model.root, directory, settings, f"U-Net, {name}", datalist, parent_run=run.tracking_run
        )
        return Bundle(root, device=device)


def _read_source_cases(
    source: str | Path, labels: Sequence[str], binary: bool
) -> tuple[list[Case], list[Case]]:
    """Read and validate the training and validation cases, so that errors precede the training."""
    training = read_datalist(str(source), None, "training", labels)
    validation = read_datalist(str(source), None, "validation", labels)[:_MAX_EVALUATION_CASES]
    reader = ReadScand("MR", labels, binary=binary)
    label_ids = [find_present_ids(reader(case)["truth"].array) for case in training + validation]
    require_all_labels(labels, set().union(*label_ids[: len(training)]))
    subjects = map_scans_to_subjects(source)
    return training, [case | {"subject": subjects[case["image"]]} for case in validation]


def _generate_pseudo_labels(model: Bundle, crops: Sequence[Case], directory: Path) -> list[Case]:
    """Return the crops in which `model` detects a hippocampus, with its mask as their `label`."""
    cases = []
    for index, crop in enumerate(crops):
        path = directory / f"{index}.nii"
        # Rewriting a mask would invalidate the case cache of a resumed run.
        if not path.exists():
            scan = read_volume(crop["image"])
            mask = segment_or_empty(partial(segment_scan, model), scan)
            if not mask.any():
                continue
            with atomic_directory(directory, directory.parent) as staging_directory:
                write_labels(mask, scan, staging_directory / path.name)
        cases.append({"image": crop["image"], "label": str(path)})
    return cases
