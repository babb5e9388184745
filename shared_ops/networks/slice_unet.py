"""The 2D U-Net of the CDD-GAN paper."""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def _build_block(in_channels: int, out_channels: int, is_first: bool = False) -> nn.Sequential:
    """Build two pre-activation convolutions. The first block omits its first norm and ReLU."""
    layers: list[nn.Module] = []
    for width in (in_channels, out_channels):
        layers += [
            nn.BatchNorm2d(width),
            nn.ReLU(True),
            nn.Conv2d(width, out_channels, 3, padding=1),
        ]
    return nn.Sequential(*layers[2 * is_first :])


class SliceUNet(nn.Module):
    """Maps slices (B, 1, X, Y) of any size to logits; `channels` has each level's width."""

    def __init__(self, out_channels: int, channels: Sequence[int]) -> None:
        super().__init__()
        levels = list(pairwise(channels))
        self.entry = _build_block(1, channels[0], is_first=True)
        self.encoder = nn.ModuleList(
            _build_block(fine_width, coarse_width) for fine_width, coarse_width in levels
        )
        self.decoder = nn.ModuleList(
            _build_block(fine_width + coarse_width, fine_width)
            for fine_width, coarse_width in levels[::-1]
        )
        self.head = nn.Conv2d(channels[0], out_channels, 1)

    def forward(self, image: Tensor) -> Tensor:
        skips = [self.entry(image)]
        for block in self.encoder:
            skips.append(block(F.max_pool2d(skips[-1], 2, ceil_mode=True)))
        x = skips.pop()
        for block in self.decoder:
            skip = skips.pop()
            x = F.interpolate(x, scale_factor=2.0)[:, :, : skip.shape[2], : skip.shape[3]]
            x = block(torch.cat([x, skip], 1))
        return self.head(x)
