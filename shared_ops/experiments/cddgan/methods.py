"""The methods of the CDD-GAN paper."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

from shared_ops.bundling import Bundle
from shared_ops.datasets.domains import ORIGINAL
from shared_ops.experiments.cddgan.mri_folds import prepare_folds
from shared_ops.experiments.cddgan.training import MriModel, MriTraining
from shared_ops.experiments.protocol import Experiment, Method
from shared_ops.experiments.published import get_cddgan_results
from shared_ops.inferers.scans import segment_crops
from shared_ops.phantom.datasets import write_mri_data

_SOURCE_ONLY = "source labels"
_ALL_DOMAINS = "source labels; unlabelled images of all domains"


def _build_model(fold: MriTraining, unet: Path, generator: Path | None = None) -> MriModel:
    bundle = fold.stages.open_bundle(unet, generator_bundle=generator)
    bundles = (generator, unet) if generator else (unet,)
    return MriModel(lambda scan, _: segment_crops(bundle, scan), bundles, generator)


def _train_cdd_gan(fold: MriTraining) -> Path:
    return fold.train_generator("CDD-GAN")


def _train_dr_gan(fold: MriTraining) -> Path:
    return fold.train_generator("DR-GAN", cycle_weight=0)


def _train_sd_net(fold: MriTraining) -> Path:
    return fold.train_generator("SD-Net", "sd_net", labelled=True)


def _train_with_generator(
    train: Callable[[MriTraining], Path], retrain_unet: bool, fold: MriTraining
) -> MriModel:
    generator = train(fold)
    return _build_model(fold, fold.train_paper_unet(generator if retrain_unet else None), generator)


def _train_sa_gan(fold: MriTraining) -> MriModel:
    unet = fold.train_paper_unet()
    generator = fold.train_generator("SA-GAN", "sa_gan", unet_bundle=unet)
    generator_source = fold.stages.open_bundle(unet, generator_bundle=generator).get("generator")

    @cache
    def open_domain_bundle(domain: str) -> Bundle:
        """A scan of a domain without a translator is not translated."""
        is_known = domain in generator_source.bundle.get("domains")
        translation = generator_source.get_input_translation(into=domain if is_known else ORIGINAL)
        return fold.stages.open_bundle(unet, input_translation=translation)

    # SA-GAN takes each image's domain as input, so domain classification is meaningless.
    return MriModel(
        lambda scan, domain: segment_crops(open_domain_bundle(domain), scan),
        (generator, unet),
        evaluate_classifier=False,
    )


_METHODS = {
    "unet_p": Method(
        "UNet_P", _SOURCE_ONLY, lambda fold: _build_model(fold, fold.train_paper_unet())
    ),
    "cddgan": Method("CDD-GAN", _ALL_DOMAINS, partial(_train_with_generator, _train_cdd_gan, True)),
    "cddgan_not_retrained": Method(
        "CDD-GAN, not retrained",
        _ALL_DOMAINS,
        partial(_train_with_generator, _train_cdd_gan, False),
    ),
    "default": Method(
        "Default", _SOURCE_ONLY, lambda fold: _build_model(fold, fold.train_default_unet())
    ),
    "drgan": Method("DR-GAN", _ALL_DOMAINS, partial(_train_with_generator, _train_dr_gan, False)),
    "drgan_retrained": Method(
        "DR-GAN, retrained", _ALL_DOMAINS, partial(_train_with_generator, _train_dr_gan, True)
    ),
    "sd_net": Method("SD-Net", _ALL_DOMAINS, partial(_train_with_generator, _train_sd_net, False)),
    "sa_gan": Method("SA-GAN", _ALL_DOMAINS, _train_sa_gan),
}
CDDGAN = Experiment(
    title="CDD-GAN",
    methods=_METHODS,
    proposed="cddgan",
    default_fold_count=1,
    default_step_count=6000,
    prepare_folds=prepare_folds,
    write_smoke_data=write_mri_data,
    get_published_results=get_cddgan_results,
)
