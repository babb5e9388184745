"""Compare the initial and the adapted hippocampus model, without target-domain ground truth."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np
from PIL import Image
from tqdm import tqdm

from shared_ops.adaptation.cddgan_acceptance import ModelScores, check_degradation
from shared_ops.adaptation.domain_shift import MIN_SUBJECTS, train_domain_classifier
from shared_ops.adaptation.report import AdaptationReport
from shared_ops.adaptation.strategy import AdaptationRun
from shared_ops.bundling import Bundle
from shared_ops.bundling.generator import GENERATOR_DIRECTORY
from shared_ops.images.intensity import VolumeTransform
from shared_ops.inferers.scans import segment_crops, segment_or_empty, segment_scan
from shared_ops.io.pseudonyms import redact_strings
from shared_ops.io.reader import read_labels, read_volume
from shared_ops.io.volume import Volume
from shared_ops.metrics.domain_classification import DomainClassificationResult
from shared_ops.metrics.overlap import compute_binary_dice
from shared_ops.phantom.rescans import simulate_rescan
from shared_ops.utils.types import Case
from shared_ops.visualization.page import Section, Table
from shared_ops.visualization.preview import draw_comparison, draw_grid

HIPPOCAMPUS_ADAPTATION_FORMAT = 2
SOURCE_DOMAIN = "source"
_PREVIEW_COUNT = 4
_RESCANNED_CROPS_PER_SITE = 20
_RESCANS_PER_CROP = 5
_EXPLANATION = (
    "The new scans have no labels, so no metric here is their Dice. The classifier distinguishes "
    "source crops from new ones, before and after the generator translates all to one site's "
    "domain. Blank images would also bring it to chance level, so read it together with the Dice "
    "on the translated crops."
)
CasesByDomain = Mapping[str, Sequence[Case]]
Translations = Mapping[str, VolumeTransform]


def compare_on_crops(
    run: AdaptationRun, initial_model: Bundle, adapted_model: Bundle
) -> AdaptationReport:
    """Score both models on held-out source crops and on all target crops; apply the criteria."""
    domains = {SOURCE_DOMAIN: run.split.held_out}
    for case in run.data.cases:
        domains.setdefault(case["domain"], []).append(case)
    generator = adapted_model.get("generator")
    _, *sites = domains
    translations = {site: generator.get_input_translation(into=site) for site in sites}
    before = _evaluate_model(initial_model, domains, translations)
    after = _evaluate_model(adapted_model, domains, translations)
    classifications = _classify_domains(run, domains, adapted_model, sites[0])
    fields = {
        "hippocampus_adaptation_format": HIPPOCAMPUS_ADAPTATION_FORMAT,
        "before": asdict(before),
        "after": asdict(after),
        "classifier": {key: result.get_report_fields() for key, result in classifications.items()},
    }
    sections = [Section("Metrics", _EXPLANATION)]
    sections += [_build_confusion_section(*item) for item in classifications.items()]
    images = {"The generator": _draw_translations(initial_model, domains, translations)}
    for case in _subsample_cases(run.data.cases, _PREVIEW_COUNT):
        scan = read_volume(case["image"])
        models = {"Before": initial_model, "After": adapted_model}
        masks = {title: segment_crops(model, scan) for title, model in models.items()}
        images[case["scan"]] = draw_comparison(scan, masks, None)
    images = redact_strings(images, run.data.replacements)
    sections += [Section(title, image=image) for title, image in images.items()]
    acceptance = check_degradation(before, after, classifications)
    return AdaptationReport(acceptance, fields, "Adaptation to a new scanner", sections)


def _subsample_cases(cases: Sequence[Case], max_count: int) -> Sequence[Case]:
    return cases[:: math.ceil(len(cases) / max_count)]


def _evaluate_model(
    model: Bundle, domains: CasesByDomain, translations: Translations
) -> ModelScores:
    variants = [model]
    for translation in translations.values():
        variants.append(
            Bundle(model.root, device=model.get("device"), input_translation=translation)
        )
    dice = []
    for case in tqdm(domains[SOURCE_DOMAIN], "Evaluating", leave=False, disable=None):
        scan = read_volume(case["image"])
        ground_truth = read_labels(case["label"]).array
        masks = (segment_crops(variant, scan) for variant in variants)
        dice.append([compute_binary_dice(mask, ground_truth) for mask in masks])
    source_dice, *translated_dice = np.mean(dice, 0)
    volumes_ml = []
    sites = {}
    rescan_cvs = []
    for site in translations:
        crops = domains[site]
        segment = partial(segment_scan, model)
        site_ml = [_measure_volume_ml(segment, read_volume(crop["image"])) for crop in crops]
        volumes_ml += site_ml
        detected_ml = [volume for volume in site_ml if volume] or [0]
        sites[site] = {
            "crops": float(len(crops)),
            "mean_ml": round(float(np.mean(detected_ml)), 3),
            "sd_ml": round(float(np.std(detected_ml)), 3),
        }
        for crop in _subsample_cases(crops, _RESCANNED_CROPS_PER_SITE):
            rescan_cvs.append(_compute_rescan_cv(model, read_volume(crop["image"])))
    return ModelScores(
        source_dice=round(float(source_dice), 4),
        moved_dice=round(float(np.mean(translated_dice)), 4),
        found=round(float(np.mean(np.greater(volumes_ml, 0))), 4),
        mean_ml=round(float(np.mean(volumes_ml)), 4),
        rescan_cv=rescan_cvs,
        sites=sites,
    )


def _measure_volume_ml(segment: Callable[[Volume], np.ndarray], scan: Volume) -> float:
    return np.count_nonzero(segment_or_empty(segment, scan)) * scan.grid.voxel_ml


def _compute_rescan_cv(model: Bundle, crop: Volume) -> float | None:
    """Return the volume's coefficient of variation in percent; None if a mask is empty."""
    rescans = (simulate_rescan(crop, seed, degrees=5) for seed in range(_RESCANS_PER_CROP))
    volumes = [_measure_volume_ml(partial(segment_crops, model), rescan) for rescan in rescans]
    return float(100 * np.std(volumes, ddof=1) / np.mean(volumes)) if all(volumes) else None


def _classify_domains(
    run: AdaptationRun, domains: CasesByDomain, adapted_model: Bundle, target_domain: str
) -> dict[str, DomainClassificationResult]:
    """Train a classifier `before` and `after` translation, if each domain has enough subjects."""
    if min(len({case["subject"] for case in cases}) for cases in domains.values()) < MIN_SUBJECTS:
        return {}
    entries = [case | {"domain": name} for name, cases in domains.items() for case in cases]
    base_settings: dict[str, Any] = {"device": adapted_model.get("device")}
    translation_settings = base_settings | {
        "generator_bundle": adapted_model.root / GENERATOR_DIRECTORY,
        "unet_bundle": adapted_model.root,
        "into": target_domain,
    }
    return {
        stage: train_domain_classifier(entries, run.directory / stage, settings, run.tracking_run)
        for stage, settings in (("before", base_settings), ("after", translation_settings))
    }


def _build_confusion_section(stage: str, result: DomainClassificationResult) -> Section:
    columns = ["Held-out subjects of", *(f"classified as {name}" for name in result.domains)]
    counts = result.confusion.tolist()
    rows = [[name, *row] for name, row in zip(result.domains, counts, strict=True)]
    return Section(f"Classifier {stage}", table=Table(columns, rows))


def _draw_translations(
    model: Bundle, domains: CasesByDomain, translations: Translations
) -> Image.Image:
    """Draw one slice of two crops per domain, as the input and translated to each site."""
    transforms = [replace(model.get("scaling"), per_slice=False), *translations.values()]
    rows = {}
    for name, cases in domains.items():
        for number, case in enumerate(cases[:2], start=1):
            crop = model.get("to_working_grid")({"scan": read_volume(case["image"])})["image"][0]
            volumes = (transform(crop) for transform in transforms)
            rows[f"{name} {number}"] = [v[:, :, v.shape[2] // 3].cpu().numpy() for v in volumes]
    return draw_grid(rows, ["input", *(f"as {site}" for site in translations)])
