"""Generators: an encoder to content, and a decoder from content, domain and noise."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# The paper's layer widths. A negative width marks a stride of 2 (transposed in the decoder).
_ENCODER = (32, 64, -64, 64, 128, -128, 96, 192, -192, 128, 256)
_DECODER = (128, 192, -192, 96, 128, -128, 64, 64, -64, 32)
_SEED_SIZE = 8


class Generator(nn.Module):
    """Translates slices (B, 1, X, Y) scaled to 0..1 into `domain` (B,), by default domain 0."""

    def __init__(
        self, encoder: nn.Module, decoder: nn.Module, domain_count: int, noise_size: int
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self.decoder = decoder
        self.domains = domain_count
        self.noise = noise_size

    def forward(
        self, image: Tensor, domain: Tensor | None = None, noise: Tensor | None = None
    ) -> Tensor:
        nx = image.shape[2]
        ny = image.shape[3]
        if domain is None:
            domain = image.new_zeros(len(image), dtype=torch.long)
        if noise is None:
            noise = image.new_zeros(len(image), self.noise)
        style = torch.cat([F.one_hot(domain, self.domains).to(noise.dtype), noise], 1)
        content = self.encoder(F.pad(image, [0, ny % 2, 0, nx % 2], "replicate"))
        return self.decoder(content, style)[:, :, :nx, :ny]


def _build_paper_layers(in_channels: int, widths: Sequence[int], transposed: bool) -> nn.Sequential:
    layers: list[nn.Module] = []
    for width in widths:
        stride = 2 if width < 0 else 1
        out_channels = abs(width)
        convolution = (
            nn.ConvTranspose2d(in_channels, out_channels, 3, stride, 1, stride - 1, bias=False)
            if transposed
            else nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False)
        )
        layers += [convolution, nn.BatchNorm2d(out_channels), nn.ELU(inplace=True)]
        in_channels = out_channels
    return nn.Sequential(*layers)


def _scale_widths(widths: Sequence[int], factor: float) -> list[int]:
    return [round(width * factor) for width in widths]


class BottleneckEncoder(nn.Sequential):
    """The paper's encoder: slices to (B, 256, 1, 1). `width` scales all but the last layer."""

    out_channels = _ENCODER[-1]

    def __init__(self, width: float) -> None:
        widths = [*_scale_widths(_ENCODER[:-1], width), self.out_channels]
        super().__init__(*_build_paper_layers(1, widths, False), nn.AdaptiveAvgPool2d(1))


class _BottleneckDecoder(nn.Module):
    def __init__(self, style_size: int, width: float) -> None:
        super().__init__()
        content_size = BottleneckEncoder.out_channels
        channels = round(content_size * width)
        self.seed = nn.Linear(content_size + style_size, channels * _SEED_SIZE**2)
        self.layers = _build_paper_layers(channels, [*_scale_widths(_DECODER, width), 1], True)

    def forward(self, content: Tensor, style: Tensor) -> Tensor:
        seed = self.seed(torch.cat([content.flatten(1), style], 1))
        return self.layers(seed.view(len(seed), -1, _SEED_SIZE, _SEED_SIZE))


class BottleneckGenerator(Generator):
    """The paper's generator, for 64x64 slices. `width` scales the layers; the paper uses 1."""

    def __init__(self, domains: Sequence[str], noise: int, width: float) -> None:
        decoder = _BottleneckDecoder(len(domains) + noise, width)
        super().__init__(BottleneckEncoder(width), decoder, len(domains), noise)


def _build_convolution(in_channels: int, out_channels: int) -> nn.Conv2d:
    return nn.Conv2d(in_channels, out_channels, 3, padding=1)


class _SpatialEncoder(nn.Module):
    def __init__(self, channels: int, depth: int) -> None:
        super().__init__()
        self.entry = nn.Conv2d(1, channels, 6, 2, 2, padding_mode="replicate")
        self.units = nn.ModuleList(_build_convolution(channels, channels) for _ in range(depth))
        self.context = nn.Conv2d(channels, channels, 1)

    def forward(self, image: Tensor) -> Tensor:
        x = self.entry(4 * image - 2)
        # Global context: a contrast curve can be estimated only from the whole slice.
        x = x + self.context(F.silu(x).mean((2, 3), keepdim=True))
        for unit in self.units:
            x = x + unit(F.silu(x))
        return torch.cat([F.pixel_unshuffle(image, 2), x], 1)


def _apply_binomial_filter(image: Tensor) -> Tensor:
    """Blur with a 3x3 binomial kernel."""
    return F.avg_pool2d(F.avg_pool2d(F.pad(image, [1, 1, 1, 1], "replicate"), 2, 1), 2, 1)


class _SpatialDecoder(nn.Module):
    def __init__(self, style_size: int, channels: int, depth: int) -> None:
        super().__init__()
        self.units = nn.ModuleList(_build_convolution(channels, channels) for _ in range(depth))
        self.styles = nn.ModuleList(nn.Linear(style_size, 2 * channels) for _ in range(depth))
        self.change = _build_convolution(channels, 4)
        for parameter in self.change.parameters():
            nn.init.zeros_(parameter)

    def forward(self, content: Tensor, style: Tensor) -> Tensor:
        pixels = content[:, :4]
        x = content[:, 4:]
        for unit, style_layer in zip(self.units, self.styles, strict=True):
            gain, offset = style_layer(style)[:, :, None, None].chunk(2, 1)
            x = x * (1 + gain) + offset
            x = x + unit(F.silu(x))
        image = F.pixel_shuffle(pixels, 2)
        blurred = _apply_binomial_filter(image)
        # Brightness, contrast, fine detail and coarser detail.
        changes = [
            torch.full_like(image, 0.1),
            image * (1 - image),
            4 * (blurred - image),
            4 * (_apply_binomial_filter(_apply_binomial_filter(blurred)) - blurred),
        ]
        weights = F.interpolate(self.change(F.silu(x)), scale_factor=2.0, mode="bilinear")
        return image + (weights * torch.cat(changes, 1)).sum(1, keepdim=True)


class SpatialGenerator(Generator):
    """A generator whose content is a feature map at half resolution, for slices of any size.

    The map includes the input pixels, and the decoder predicts a local change of their brightness,
    contrast and sharpness. It is initialised as the identity, and cannot deform the anatomy.

    Args:
        noise: the length of the noise vector.
        channels, depth: the width and the number of residual units of encoder and decoder.
    """

    def __init__(self, domains: Sequence[str], noise: int, channels: int, depth: int) -> None:
        decoder = _SpatialDecoder(len(domains) + noise, channels, depth)
        super().__init__(_SpatialEncoder(channels, depth), decoder, len(domains), noise)
