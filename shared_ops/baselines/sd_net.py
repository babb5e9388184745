"""SD-Net (Chartsias et al., 2019): a map of the anatomy, a style code, and a decoder of both."""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from monai.transforms import Transform
from torch import Tensor, nn

from shared_ops.baselines.joint import LossTerms
from shared_ops.losses import SparseDiceCELoss
from shared_ops.networks import SliceUNet
from shared_ops.utils.types import DataDict

_DECODER_LAYER_COUNT = 4


def _build_convolutions(widths: Sequence[int], stride: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for in_channels, out_channels in pairwise(widths):
        layers += [nn.Conv2d(in_channels, out_channels, 3, stride, 1), nn.LeakyReLU(0.2)]
    return nn.Sequential(*layers)


class _FilmDecoder(nn.Module):
    def __init__(self, style: int, width: int) -> None:
        super().__init__()
        self.entry = nn.Conv2d(1, width, 3, padding=1)
        self.exit = nn.Conv2d(width, 1, 3, padding=1)
        self.layers = nn.ModuleList(
            _build_convolutions([width] * 2, 1) for _ in range(_DECODER_LAYER_COUNT)
        )
        self.films = nn.ModuleList(nn.Linear(style, 2 * width) for _ in range(_DECODER_LAYER_COUNT))

    def forward(self, anatomy: Tensor, style: Tensor) -> Tensor:
        x = self.entry(anatomy)
        for layer, film in zip(self.layers, self.films, strict=True):
            gain, offset = film(style)[:, :, None, None].chunk(2, 1)
            x = x + layer(x) * (1 + gain) + offset
        return self.exit(x).float()


class SdNet(nn.Module):
    """Translates slices into `domain`, with the style code of that domain's last training slice.

    The anatomy is one continuous channel, as in the CDD-GAN authors' version.

    Args:
        mask_weight: the weight of the segmentation loss, which uses the source domain's labels.
    """

    references: Tensor

    def __init__(
        self, domains: Sequence[str], channels: Sequence[int], style: int, mask_weight: float
    ) -> None:
        super().__init__()
        width = channels[0]
        self.anatomy = nn.Sequential(SliceUNet(1, channels), nn.Sigmoid())
        self.style = nn.Sequential(
            _build_convolutions([2, width, width, width], 2),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(width, 2 * style),
        )
        self.decoder = _FilmDecoder(style, width)
        self.segmenter = nn.Sequential(
            _build_convolutions([1, width, width], 1), nn.Conv2d(width, 2, 1)
        )
        self.mask_weight = mask_weight
        self.supervised = SparseDiceCELoss()
        self.register_buffer("references", torch.zeros(len(domains), style))

    def forward(self, image: Tensor, domain: Tensor) -> Tensor:
        return self.decoder(self.anatomy(image), self.references[domain])

    def compute_loss_terms(self, batch: dict[str, Tensor]) -> LossTerms:
        image = batch["image"]
        is_source = batch["domain"] == 0
        anatomy = self.anatomy(image).float()
        mean, log_variance = self._encode_style(image, anatomy)
        self.references[batch["domain"]] = mean.detach()
        code = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        random_code = torch.randn_like(mean)
        terms = {
            "image": F.l1_loss(self.decoder(anatomy, code), image),
            "divergence": (mean.square() + log_variance.exp() - log_variance - 1).mean() / 2,
            "code": F.l1_loss(
                self._encode_style(self.decoder(anatomy, random_code), anatomy)[0], random_code
            ),
        }
        loss = torch.stack(list(terms.values())).sum()
        if is_source.any():
            logits = self.segmenter(anatomy[is_source])
            terms["mask"] = self.supervised(logits, batch["label"][is_source])
            loss = loss + self.mask_weight * terms["mask"]
        return terms | {"loss": loss}

    def _encode_style(self, image: Tensor, anatomy: Tensor) -> tuple[Tensor, ...]:
        return self.style(torch.cat([image, anatomy], 1)).float().chunk(2, 1)


class BlankLabeld(Transform):
    """Add an empty `label` to a slice without one, so that it can be collated."""

    def __call__(self, data: DataDict) -> DataDict:
        return {"label": torch.zeros_like(data["image"])} | data
