"""The least-squares CycleGAN of SynSeg-Net and SA-GAN, on slices (B, 1, X, Y) in 0..1."""

from collections import deque
from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

from shared_ops.baselines.joint import LossTerms


def _build_layer(in_channels: int, out_channels: int, stride: int = 1) -> nn.Sequential:
    # One group per channel equals instance norm, but accepts a 1x1 feature map.
    norm = nn.GroupNorm(out_channels, out_channels)
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, 3, stride, 1), norm, nn.LeakyReLU(0.2)
    )


class Translator(nn.Module):
    """A ResNet generator that halves the resolution for each of `channels` after the first.

    It adds a residual, initially zero, to its input, so that a short training does not blur it.
    """

    def __init__(self, channels: Sequence[int], blocks: int) -> None:
        super().__init__()
        self.entry = _build_layer(1, channels[0])
        width = channels[-1]
        self.down = nn.ModuleList(
            _build_layer(in_channels, out_channels, 2)
            for in_channels, out_channels in pairwise(channels)
        )
        self.blocks = nn.ModuleList(
            nn.Sequential(_build_layer(width, width), _build_layer(width, width)[:2])
            for _ in range(blocks)
        )
        self.up = nn.ModuleList(
            _build_layer(in_channels, out_channels)
            for in_channels, out_channels in pairwise(channels[::-1])
        )
        self.change = nn.Conv2d(channels[0], 1, 3, padding=1)
        for parameter in self.change.parameters():
            nn.init.zeros_(parameter)

    def forward(self, image: Tensor) -> Tensor:
        x = self.entry(image)
        sizes = []
        for layer in self.down:
            sizes.append(x.shape[2:])
            x = layer(x)
        for block in self.blocks:
            x = x + block(x)
        for layer in self.up:
            x = layer(F.interpolate(x, sizes.pop()))
        return image + self.change(x).float()


class Critic(nn.Module):
    """A least-squares patch discriminator, with a history of `pool` generated images."""

    def __init__(self, channels: Sequence[int], pool: int = 0) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(1, channels[0], 4, 2, 1),
            nn.LeakyReLU(0.2),
            *(
                _build_layer(in_channels, out_channels, 2)
                for in_channels, out_channels in pairwise(channels)
            ),
            nn.Conv2d(channels[-1], 1, 3, padding=1),
        )
        self.fake_pool: deque[Tensor] = deque(maxlen=pool)

    def forward(self, real: Tensor, fake: Tensor) -> tuple[Tensor, Tensor]:
        """Return the generator's and the critic's loss; each has gradients for that one only."""
        frozen = {name: weight.detach() for name, weight in self.layers.named_parameters()}
        generator_loss = (functional_call(self.layers, frozen, fake).float() - 1).square().mean()
        real_loss = (self.layers(real.detach()).float() - 1).square().mean()
        fake_loss = self.layers(self._sample_from_pool(fake.detach())).float().square().mean()
        return generator_loss, (real_loss + fake_loss) / 2

    def _sample_from_pool(self, fakes: Tensor) -> Tensor:
        candidates = [*self.fake_pool, *fakes]
        self.fake_pool.extend(fakes)
        return torch.stack(
            [candidates[index] for index in torch.randperm(len(candidates))[: len(fakes)].tolist()]
        )


class CycleGan(nn.Module):
    """Two translators and their critics; `as_target`, `as_source` and `cycle` are loss weights."""

    def __init__(
        self,
        channels: Sequence[int],
        blocks: int,
        pool: int,
        as_target: float,
        as_source: float,
        cycle: float,
    ) -> None:
        super().__init__()
        self.to_target = Translator(channels, blocks)
        self.to_source = Translator(channels, blocks)
        self.target_critic = Critic(channels, pool)
        self.source_critic = Critic(channels, pool)
        self.weights = {
            "as_target": as_target,
            "as_source": as_source,
            "cycle": cycle,
            "critics": 1,
        }

    def forward(self, source: Tensor, target: Tensor) -> tuple[LossTerms, Tensor, Tensor]:
        """Return the loss terms with their weighted sum `loss`, and both translated batches."""
        as_target = self.to_target(source)
        as_source = self.to_source(target)
        terms: LossTerms = {}
        terms["as_target"], target_critic_loss = self.target_critic(target, as_target)
        terms["as_source"], source_critic_loss = self.source_critic(source, as_source)
        terms["critics"] = target_critic_loss + source_critic_loss
        terms["cycle"] = F.l1_loss(self.to_source(as_target), source)
        terms["cycle"] = terms["cycle"] + F.l1_loss(self.to_target(as_source), target)
        loss = torch.stack([self.weights[name] * term for name, term in terms.items()]).sum()
        return terms | {"loss": loss}, as_target, as_source
