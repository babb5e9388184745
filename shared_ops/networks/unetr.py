"""The compact UNETR of `coarse_unetr`."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shared_ops.networks.unet import ResidualUNet
from shared_ops.utils.errors import UsageError


class TransformerBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.project = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, tokens: Tensor, bias: Tensor) -> Tensor:
        qkv = self.qkv(tokens).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], bias.to(qkv.dtype))
        tokens = tokens + self.project(attended.transpose(1, 2).flatten(2))
        return tokens + self.mlp(tokens)


class Transformer(nn.Module):
    """Transformer blocks over the voxels of a feature map.

    A distance-dependent attention bias, with one decay rate per head, replaces the position
    embedding. A network trained on patches can therefore process a whole scan in one pass.
    """

    def __init__(self, width: int, blocks: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.blocks = nn.ModuleList(TransformerBlock(width, heads) for _ in range(blocks))

    def forward(self, features: Tensor) -> Tensor:
        axes = [torch.arange(n, device=features.device).float() for n in features.shape[2:]]
        positions = torch.stack(torch.meshgrid(axes, indexing="ij"), dim=-1).flatten(0, 2)
        squared_distance = (positions[:, None] - positions).square().sum(-1)
        rates = torch.logspace(-1, 0, self.heads, device=features.device)
        bias = -rates[None, :, None, None] * squared_distance
        tokens = features.flatten(2).transpose(1, 2)
        for block in self.blocks:
            tokens = block(tokens, bias)
        return tokens.transpose(1, 2).reshape(features.shape)


class CompactUNETR(ResidualUNet):
    """A UNETR whose tokens are embedded by a convolutional encoder, which also feeds the skips.

    Args:
        labels: names of the structures; the output has one more channel, background, first.
        blocks: number of transformer blocks, at least one. Their width is `channels[-1]`.
        heads: attention heads per block.

    `ResidualUNet` describes the other arguments.
    """

    def __init__(
        self,
        labels: Sequence[str],
        channels: Sequence[int],
        encoder_depths: Sequence[int],
        decoder_depths: Sequence[int],
        stride: Sequence[int],
        blocks: int,
        heads: int,
    ) -> None:
        if blocks < 1:
            raise UsageError(f"a UNETR needs at least one transformer block, not {blocks}")
        layout = (channels, encoder_depths, decoder_depths, stride)
        transformer = Transformer(channels[-1], blocks, heads)
        super().__init__(1, len(labels) + 1, *layout, transformer, background_bias=4.0)
