"""Synthesise other MRI contrasts from T1-weighted crops of the hippocampus."""

import torch
from monai.config import KeysCollection
from torch import Tensor

from shared_ops.transforms.batch import BatchTransform
from shared_ops.transforms.batch_filters import (
    blur_batch,
    compute_masked_mean,
    estimate_percentiles,
)
from shared_ops.transforms.random_values import (
    draw_choice,
    draw_field,
    draw_flags,
    draw_uniform,
    make_vector,
)

# Relative frequency, and the ranges of CSF and of white matter as multiples of grey matter.
_CONTRASTS = {
    "T1 with little grey-white contrast": (1.0, (0.2, 0.7), (1.1, 1.4)),
    "T2": (1.2, (1.4, 2.6), (0.45, 0.78)),
    "FLAIR": (1.5, (0.05, 0.5), (0.5, 0.86)),
    "proton density": (0.6, (0.75, 1.3), (0.6, 0.85)),
}
_DEFAULT_GREY_MATTER = 0.55


class RandBrainContrastd(BatchTransform):
    """Remap T1-weighted images in 0..1 to T2, FLAIR, proton density or spin-echo T1 contrast.

    The labelled voxels define the intensity of grey matter. Voxels of 0 stay 0.
    """

    def __init__(
        self, prob: float = 0.5, keys: KeysCollection = "image", label_key: str = "label"
    ) -> None:
        super().__init__(keys, label_key, prob)

    def augment(self, image: Tensor, label: Tensor) -> tuple[Tensor, Tensor]:
        smooth = blur_batch(image, draw_uniform(image, 0.4, 0.8))
        grey = compute_masked_mean(image, label > 0)
        grey = torch.where(grey > 0, grey, _DEFAULT_GREY_MATTER).clamp(0.2, 0.85)
        csf_end = grey * draw_uniform(image, 0.8, 1)
        csf = ((csf_end - smooth) / (csf_end - grey * draw_uniform(image, 0.2, 0.5))).clamp(0, 1)
        white_start = grey * draw_uniform(image, 0.95, 1.1)
        white = ((smooth - white_start) / (draw_uniform(image, 0.45, 0.8) * (1 - grey))).clamp(0, 1)
        csf_level, white_level = self._draw_levels(image)
        fields = draw_field(image, (1, 1, 1), 6, 3)
        # Vessels, dura and choroid plexus are dark like CSF in T1, but not in other contrasts.
        is_not_csf = (4 * (fields[:, :1] - draw_uniform(image, 0.3, 1.5))).clamp(0, 1)
        csf_level = csf_level + is_not_csf * (draw_uniform(image, 0.1, 1.4) - csf_level)
        result = 1 + csf * (csf_level - 1) + white * (white_level - 1)
        # The hippocampus is brighter than the neocortex in FLAIR, and more so if sclerotic.
        gain = draw_flags(image, 0.4) * draw_uniform(image, 0, 0.15)
        result = result * (1 + gain * blur_batch((label > 0).float(), 1.5))
        result = result * (1 + draw_uniform(image, 0, 0.06) * fields[:, 1:2])
        # Enhancing vessels and white-matter lesions.
        is_bright = (5 * (fields[:, 2:] - draw_uniform(image, 1, 1.8))).clamp(0, 1) * (label == 0)
        result = result + draw_flags(image, 0.3) * draw_uniform(image, 0.2, 0.8) * is_bright
        darkest, brightest = estimate_percentiles(torch.where(image > 0, result, 1), (0.5, 99))
        scaled = (result - darkest) / (brightest - darkest).clamp(min=0.1)
        return scaled.clamp(1e-3, 1) * (image > 0), label

    @staticmethod
    def _draw_levels(image: Tensor) -> list[Tensor]:
        """Draw a contrast, and its intensities of CSF and of white matter."""
        contrasts = list(_CONTRASTS.values())
        choice = draw_choice(image, [weight for weight, _, _ in contrasts])
        levels = []
        for ranges in ([csf for _, csf, _ in contrasts], [white for _, _, white in contrasts]):
            lows = make_vector(image, [low for low, _ in ranges])
            highs = make_vector(image, [high for _, high in ranges])
            values = lows + draw_uniform(image) * (highs - lows)
            levels.append((choice * values).sum(1, keepdim=True))
        return levels
