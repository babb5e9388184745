"""The generator that translates the input of a U-Net or a classifier."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from shared_ops.bundling.bundle import Bundle
from shared_ops.bundling.overrides import parse_bool
from shared_ops.images.intensity import VolumeTransform
from shared_ops.utils.errors import UsageError
from shared_ops.utils.files import compute_file_hash

GENERATOR_DIRECTORY = "generator"


class GeneratorSource:
    """The bundle of `cddgan_disentangle` at `root`, or else the one inside `bundle_root`, or none.

    A bundle that was trained with a generator holds a copy of it, in `GENERATOR_DIRECTORY`.
    """

    def __init__(
        self, root: str | Path | None, bundle_root: str | Path, device: str | torch.device
    ) -> None:
        path = Path(str(root)) if root else Path(bundle_root, GENERATOR_DIRECTORY)
        self.bundle = Bundle(path, device=device) if root or path.is_dir() else None
        if self.bundle:
            self.bundle.require_stage("generator", "cddgan_disentangle")
        self.nested_bundles = {GENERATOR_DIRECTORY: self.bundle.root} if self.bundle else {}
        self.digest = compute_file_hash(self.bundle.weights_path) if self.bundle else None

    def get_input_translation(
        self, enabled: bool | str = True, into: str | None = None
    ) -> VolumeTransform | None:
        """Return the translation `into` a domain (default: the source); None if there is none."""
        if not (self.bundle and parse_bool(enabled)):
            return None
        inferer = replace(self.bundle.get("inferer"), into=into)
        return partial(inferer.translate_crop, network=self.bundle.get("network"))

    def get_translations(
        self, domains: Sequence[str | None] | None
    ) -> list[VolumeTransform | None]:
        """Return a translation per domain, where None is no translation; default: the source."""
        if domains is None:
            return [self.get_input_translation()]
        if not self.bundle:
            raise UsageError("train_domains needs --generator_bundle")
        return [self.get_input_translation(domain is not None, domain) for domain in domains]
