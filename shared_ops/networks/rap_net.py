"""The refiner at the size that the ContrastMix paper uses."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def _build_layers(widths: list[int], use_batch_norm: bool) -> nn.Sequential:
    layers: list[nn.Module] = []
    for in_channels, out_channels in pairwise(widths):
        norm = nn.BatchNorm3d(out_channels) if use_batch_norm else nn.Identity()
        layers += [nn.Conv3d(in_channels, out_channels, 3, padding=1), norm, nn.ReLU(True)]
    return nn.Sequential(*layers)


class RapNet(nn.Module):
    """RAP-Net's 3D U-Net: from image and prior to one logit. Sides must be multiples of 8.

    One logit is equivalent to the paper's two classes under softmax.
    """

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        widths = [width, 2 * width, 4 * width, 8 * width]
        self.encoder = nn.ModuleList(
            _build_layers([w if level else 2, w, 2 * w], True) for level, w in enumerate(widths)
        )
        decoder_widths = widths[:0:-1]
        self.ups = nn.ModuleList(
            nn.ConvTranspose3d(2 * w, 2 * w, 2, stride=2) for w in decoder_widths
        )
        self.decoder = nn.ModuleList(_build_layers([3 * w, w, w], False) for w in decoder_widths)
        self.head = nn.Conv3d(2 * width, 1, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for level in self.encoder:
            x = level(F.max_pool3d(x, 2) if len(skips) else x)
            skips.append(x)
        x = skips.pop()
        for up, level in zip(self.ups, self.decoder):  # noqa: B905 (TorchScript has no `strict`)
            x = level(torch.cat([up(x).relu(), skips.pop()], dim=1))
        return self.head(x)
