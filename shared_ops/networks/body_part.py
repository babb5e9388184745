"""The body-part regressor."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

# The distance in the superior direction over which the uncalibrated output increases by 1.
MM_PER_UNIT = 50.0


class BodyPartRegressor(nn.Module):
    """Predicts the craniocaudal position of axial slices: (B, slices, X, Y, 1) to (B, slices).

    The loss does not constrain the origin. `calibration` holds the slope and the offset that
    convert an output into a body-part score.

    Args:
        channels: the width of each level; each level halves the resolution.
    """

    calibration: Tensor

    def __init__(self, channels: Sequence[int]) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for previous_width, width in zip([1, *channels], channels, strict=False):
            for in_channels, stride in ((previous_width, 2), (width, 1)):
                convolution = nn.Conv2d(in_channels, width, 3, stride, 1, bias=False)
                layers += [convolution, nn.BatchNorm2d(width), nn.ReLU(True)]
        self.features = nn.Sequential(*layers)
        self.head = nn.Linear(channels[-1], 1)
        self.register_buffer("calibration", torch.tensor([1.0, 0.0]))

    def forward(self, slices: Tensor) -> Tensor:
        images = slices.flatten(0, 1).permute(0, 3, 1, 2)
        return self.head(self.features(images).mean((2, 3))).view(slices.shape[:2])
