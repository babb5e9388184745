"""The discriminator of CDD-GAN."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm


class DiscriminatorOutput(NamedTuple):
    """Logits: `real` (B, x, y) per patch, `identity` (B, subjects) and `domain` (B, domains)."""

    real: Tensor
    identity: Tensor
    domain: Tensor


class PatchEncoder(nn.Sequential):
    """An encoder with a small receptive field: it captures scanner texture but little anatomy."""

    def __init__(self, channels: Sequence[int]) -> None:
        layers: list[nn.Module] = []
        for level, (in_channels, out_channels) in enumerate(
            zip([1, *channels], channels, strict=False)
        ):
            kernel, stride = (4, 2) if level < 2 else (3, 1)
            layers += [
                spectral_norm(nn.Conv2d(in_channels, out_channels, kernel, stride)),
                nn.LeakyReLU(0.2),
            ]
        super().__init__(*layers)
        self.out_channels = channels[-1]

    def forward(self, input: Tensor) -> Tensor:
        # With weights of norm 1, faint texture would otherwise hardly move the logits.
        return super().forward(16 * input - 8)


class Discriminator(nn.Module):
    """Classifies slices as real or generated, by subject identity, and by domain.

    The paper's additional identity class "fake" is equivalent to the separate `real` logit.

    Args:
        encoder: returns feature maps with `encoder.out_channels` channels.
        identities: the number of subjects.
        per_domain: use one `real` logit per domain, which `domain_index` (B,) selects.
    """

    def __init__(
        self, encoder: nn.Module, identities: int, domains: Sequence[str], per_domain: bool
    ) -> None:
        super().__init__()
        feature_count = encoder.out_channels
        assert isinstance(feature_count, int)
        self.encoder = encoder
        self.real = nn.Conv2d(feature_count, len(domains) if per_domain else 1, 1)
        self.identity = nn.Linear(feature_count, identities)
        self.domain = nn.Linear(feature_count, len(domains))

    def forward(self, image: Tensor, domain_index: Tensor) -> DiscriminatorOutput:
        features = self.encoder(image)
        rows = torch.arange(len(image), device=image.device)
        real = self.real(features)[rows, domain_index % self.real.out_channels]
        pooled = features.mean((2, 3))
        return DiscriminatorOutput(
            real.float(), self.identity(pooled).float(), self.domain(pooled).float()
        )


class Gan(nn.Module):
    """The generator and the discriminator, as one module for training and checkpoints."""

    def __init__(self, generator: nn.Module, discriminator: nn.Module) -> None:
        super().__init__()
        self.generator = generator
        self.discriminator = discriminator
