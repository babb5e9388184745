"""A residual U-Net that computes its features at a fraction of the input's resolution."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def _add_normalisation(convolution: nn.Conv3d | nn.ConvTranspose3d) -> nn.Sequential:
    # Batches are a few patches, so the statistics are averaged over many of them.
    return nn.Sequential(convolution, nn.BatchNorm3d(convolution.out_channels, momentum=0.03))


class ResidualUnit(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.convolution = _add_normalisation(
            nn.Conv3d(channels, channels, 3, padding=1, bias=False)
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.convolution(x).add_(x).relu_()


def _build_residual_units(channels: int, count: int) -> list[nn.Module]:
    return [ResidualUnit(channels) for _ in range(count)]


class DecoderLevel(nn.Module):
    def __init__(self, coarse_width: int, channels: int, depth: int) -> None:
        super().__init__()
        self.up = _add_normalisation(
            nn.ConvTranspose3d(coarse_width, channels, 2, stride=2, bias=False)
        )
        self.units = nn.Sequential(*_build_residual_units(channels, depth))

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        x = self.up(x)[:, :, : skip.shape[2], : skip.shape[3], : skip.shape[4]]
        return self.units((skip + x).relu_())


def _make_interpolation_matrix(like: Tensor, in_size: int, out_size: int) -> Tensor:
    identity = torch.eye(in_size, device=like.device)[None]
    return F.interpolate(identity, size=[out_size], mode="linear")[0].to(like.dtype)


def _upsample_by_matmul(volume: Tensor, size: list[int]) -> Tensor:
    """Trilinear interpolation whose backward pass needs no atomic additions."""
    batch_size, channels, nx, ny, nz = volume.shape
    volume = volume.contiguous() @ _make_interpolation_matrix(volume, nz, size[2])
    volume = _make_interpolation_matrix(volume, ny, size[1]).t() @ volume
    volume = _make_interpolation_matrix(volume, nx, size[0]).t() @ volume.flatten(3)
    return volume.view(batch_size, channels, size[0], size[1], size[2])


class ResidualUNet(nn.Module):
    """Maps inputs of any size to logits of the same size.

    The first convolution already has `stride`, which divides the cost of every layer by the
    stride's product. Logits are interpolated back, and a learned full-resolution map added to
    the first channel (background, or the only class) restores the outlines.

    Args:
        channels: width of each level, finest first. Each further level halves the resolution.
        encoder_depths: residual units of each level.
        decoder_depths: residual units of each level but the last.
        stride: of the first convolution, 1 or 2 per axis.
        bottleneck: a module that runs on the last level.
        background_bias: the initial bias of the first logit. A positive value speeds up early
            training where most voxels are background.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        channels: Sequence[int],
        encoder_depths: Sequence[int],
        decoder_depths: Sequence[int],
        stride: Sequence[int],
        bottleneck: nn.Module | None = None,
        background_bias: float | None = None,
    ) -> None:
        super().__init__()
        sx, sy, sz = self.stride = list(stride)
        downsamplers = [
            nn.Conv3d(
                in_channels, channels[0], (sx + 2, sy + 2, sz + 2), (sx, sy, sz), 1, bias=False
            )
        ]
        levels = list(zip(channels[:-1], channels[1:], decoder_depths, strict=True))
        downsamplers += [
            nn.Conv3d(fine_width, coarse_width, 3, 2, 1, bias=False)
            for fine_width, coarse_width, _ in levels
        ]
        self.encoder = nn.ModuleList(
            nn.Sequential(
                _add_normalisation(downsampler),
                nn.ReLU(True),
                *_build_residual_units(downsampler.out_channels, depth),
            )
            for downsampler, depth in zip(downsamplers, encoder_depths, strict=True)
        )
        self.bottleneck = bottleneck or nn.Identity()
        self.decoder = nn.ModuleList(
            DecoderLevel(coarse_width, fine_width, depth)
            for fine_width, coarse_width, depth in reversed(levels)
        )
        self.head = nn.Conv3d(channels[0], out_channels, 1)
        self.detail = nn.Conv3d(channels[0], math.prod(stride), 1, bias=False)
        nn.init.zeros_(self.detail.weight)
        if background_bias is not None:
            assert self.head.bias is not None
            nn.init.constant_(self.head.bias[:1], background_bias)

    def forward(self, image: Tensor) -> Tensor:
        nx = image.shape[2]
        ny = image.shape[3]
        nz = image.shape[4]
        sx, sy, sz = self.stride
        x = F.pad(image, [0, nz % sz, 0, ny % sy, 0, nx % sx])
        # ONNX has no memory formats.
        if not torch.jit.is_tracing():
            x = x.contiguous(memory_format=torch.channels_last_3d)
        skips: list[Tensor] = []
        for level in self.encoder:
            x = level(x)
            skips.append(x)
        x = self.bottleneck(skips.pop())
        for level in self.decoder:
            x = level(x, skips.pop())
        return self._compute_logits(x)[:, :, :nx, :ny, :nz]

    def _compute_logits(self, features: Tensor) -> Tensor:
        batch_size, _, nx, ny, nz = features.shape
        sx, sy, sz = self.stride
        size = [nx * sx, ny * sy, nz * sz]
        if self.training:
            logits = _upsample_by_matmul(self.head(features), size)
        else:
            logits = F.interpolate(self.head(features), size=size, mode="trilinear")
        detail = self.detail(features).reshape(batch_size, sx, sy, sz, nx, ny, nz)
        logits[:, 0] += detail.permute(0, 4, 1, 5, 2, 6, 3).reshape(logits[:, 0].shape)
        return logits
