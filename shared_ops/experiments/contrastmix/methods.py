"""The methods and ablations of the ContrastMix paper."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from shared_ops.baselines.roth import RothCascade
from shared_ops.baselines.two_phases import NONCONTRAST_SECTION
from shared_ops.bundling import Bundle
from shared_ops.experiments.contrastmix.ct_folds import prepare_folds
from shared_ops.experiments.contrastmix.training import CtTraining
from shared_ops.experiments.protocol import Experiment, Method, Model
from shared_ops.experiments.published import get_contrastmix_results
from shared_ops.inferers.scans import segment_scan
from shared_ops.io.volume import Volume
from shared_ops.phantom.datasets import write_ct_data
from shared_ops.utils.types import PHASES

TrainFunction = Callable[[CtTraining], Model]
_CONTRAST_ONLY = "contrast labels"
_WITH_PAIRS = "contrast labels; unlabelled pairs"
_BOTH_PHASES = "labels of both phases"


def _build_model(fold: CtTraining, *bundles: Path, **overrides: Any) -> Model:
    bundle = fold.stages.open_bundle(bundles[-1], **overrides)
    return Model(lambda scan, _: segment_scan(bundle, scan), bundles)


def _make_model_factory(train: Callable[..., Path], **settings: Any) -> TrainFunction:
    return lambda fold: _build_model(fold, train(fold, **settings))


def _train_rap_net(fold: CtTraining) -> Path:
    refiner = fold.train_paper_cascade(fold.supervised_cases)
    # The refiner is shared with ContrastMix's teacher, whose UNETR is not part of RAP-Net.
    del fold.stages.requested[fold.train_unetr(fold.supervised_cases).parent]
    return fold.stages.assemble_cascade(fold.train_unet(), refiner)


def _train_contrastmix(fold: CtTraining, overlay: str | None = None, **settings: Any) -> Path:
    overlays = ["plain", overlay] if overlay else ["plain"]
    return fold.train_student(fold.train_paper_cascade(fold.contrast_cases), overlays, **settings)


def _train_adapted_cascade(fold: CtTraining) -> Path:
    teacher = fold.train_default_cascade()
    return fold.stages.assemble_cascade(
        fold.train_coarse_student(teacher), fold.train_student(teacher)
    )


def _train_roth(fold: CtTraining) -> Model:
    train = partial(
        fold.train_coarse, overlays=["plain", "unet3d", "roth"], cases=fold.supervised_cases
    )
    first = train("Roth, first stage")
    settings = {"first_bundle": first, "initial_weights": Bundle(first).weights_path}
    second = train("Roth, second stage", settings=settings)
    networks = (fold.stages.open_bundle(bundle).get("network") for bundle in (first, second))
    return _build_model(fold, first, second, network=RothCascade(*networks))


def _train_zhu(fold: CtTraining) -> Path:
    return fold.train_refiner(
        "Zhu's scales", ["plain", "zhu"], fold.supervised_cases, fold.train_unet()
    )


def _train_synseg(fold: CtTraining) -> Path:
    unlabelled = {NONCONTRAST_SECTION: [{"image": case["noncontrast"]} for case in fold.cases]}
    return fold.train_coarse(
        "SynSeg-Net", ["plain", "synseg"], fold.contrast_cases, extra_lists=unlabelled
    )


def _train_dou(fold: CtTraining) -> Model:
    overlays = ["plain", "unet3d", "dou"]
    labelled = {NONCONTRAST_SECTION: fold.noncontrast_cases}
    root = fold.train_coarse("Dou's U-Net", overlays, fold.contrast_cases, extra_lists=labelled)
    network = Bundle(root).config["coarse_network"]
    bundles_by_phase = {
        phase: fold.stages.open_bundle(root, coarse_network=network | {"phase": phase})
        for phase in PHASES
    }

    def segment(scan: Volume, phase: str) -> np.ndarray:
        return segment_scan(bundles_by_phase[phase], scan)

    return Model(segment, (root,))


def _define_supervised_method(title: str, train: TrainFunction) -> Method:
    return Method(title, _CONTRAST_ONLY, train, fully_supervised_labels=_BOTH_PHASES)


def _define_ablation(title: str, **settings: Any) -> Method:
    train = _make_model_factory(_train_contrastmix, **settings)
    return Method(title, _WITH_PAIRS, train, ablates="contrastmix")


_METHODS = {
    "rap_net": _define_supervised_method("RAP-Net", _make_model_factory(_train_rap_net)),
    "contrastmix": Method("ContrastMix", _WITH_PAIRS, _make_model_factory(_train_contrastmix)),
    "default": Method(
        "Default", _CONTRAST_ONLY, _make_model_factory(CtTraining.train_default_cascade)
    ),
    "unet3d": _define_supervised_method("3D U-Net", _make_model_factory(CtTraining.train_unet)),
    "unetr": _define_supervised_method(
        "UNETR", _make_model_factory(lambda fold: fold.train_unetr(fold.supervised_cases))
    ),
    "roth": _define_supervised_method("Roth's cascade", _train_roth),
    "zhu": _define_supervised_method("Zhu's multi-scale cascade", _make_model_factory(_train_zhu)),
    "synseg": Method(
        "SynSeg-Net", "contrast labels; unlabelled non-contrast", _make_model_factory(_train_synseg)
    ),
    "dou": Method("Dou's distillation", _BOTH_PHASES, _train_dou),
    "adapted": Method("Default, adapted", _WITH_PAIRS, _make_model_factory(_train_adapted_cascade)),
    **{
        f"t_{temperature}": _define_ablation(f"T = {temperature}", temperature=temperature)
        for temperature in (0.1, 0.5, 2, 3)
    },
    **{
        f"beta_{alpha}_{beta}": _define_ablation(f"Beta({alpha}, {beta})", alpha=alpha, beta=beta)
        for alpha, beta in ((0.5, 0.5), (1, 3), (1, 5), (2, 2), (5, 1))
    },
    "no_registration": _define_ablation("No registration", registration="none"),
    "no_mixing": _define_ablation("No mixing", overlay="unmixed"),
    "no_sharpening": _define_ablation("No sharpening", temperature=1),
    "no_student": Method(
        "No student",
        _CONTRAST_ONLY,
        _make_model_factory(lambda fold: fold.train_paper_cascade(fold.contrast_cases)),
        "contrastmix",
    ),
    "no_de_enhancement": Method(
        "No de-enhancement",
        _CONTRAST_ONLY,
        _make_model_factory(CtTraining.train_default_cascade, de_enhance_prob=0),
        "default",
    ),
    "no_coarse_adaptation": Method(
        "No coarse adaptation",
        _WITH_PAIRS,
        _make_model_factory(lambda fold: fold.train_student(fold.train_default_cascade())),
        "adapted",
    ),
}
CONTRASTMIX = Experiment(
    title="ContrastMix",
    methods=_METHODS,
    proposed="contrastmix",
    default_fold_count=5,
    default_step_count=6000,
    prepare_folds=prepare_folds,
    write_smoke_data=write_ct_data,
    get_published_results=get_contrastmix_results,
)
