"""SA-GAN (Chen et al., 2018): a CycleGAN per domain, and a critic of a frozen U-Net's masks."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shared_ops.baselines.cycle_gan import Critic, CycleGan
from shared_ops.baselines.joint import LossTerms
from shared_ops.bundling import Bundle
from shared_ops.utils.errors import UsageError


class SaGan(nn.Module):
    """Translates slices into the source domain, the first of `domains`.

    Unlike CDD-GAN's generator, its `domain` argument is the input's domain, not the output's.

    Args:
        mask_weight: the weight of the adversarial loss on the U-Net's masks.
    """

    def __init__(
        self,
        domains: Sequence[str],
        channels: Sequence[int],
        mask_weight: float,
        **cycle_gan: Any,
    ) -> None:
        super().__init__()
        self.gans = nn.ModuleList(CycleGan(channels, **cycle_gan) for _ in domains[1:])
        self.mask_critics = nn.ModuleList(Critic(channels) for _ in domains[1:])
        self.mask_weight = mask_weight
        self.segment: Callable[[Tensor], Tensor] | None = None

    def forward(self, image: Tensor, domain: Tensor) -> Tensor:
        domain_index = int(domain[0])
        return (
            self.gans[domain_index - 1].get_submodule("to_source")(image) if domain_index else image
        )

    def compute_loss_terms(self, batch: dict[str, Tensor]) -> LossTerms:
        source, *targets = (
            batch["image"][batch["domain"] == index] for index in range(len(self.gans) + 1)
        )
        domain_terms = [
            self._compute_domain_loss_terms(index, source, target)
            for index, target in enumerate(targets)
            if len(source) and len(target)
        ]
        if not domain_terms:
            return {"loss": 0 * next(self.parameters()).sum()}
        return {
            name: torch.stack([terms[name] for terms in domain_terms]).mean()
            for name in domain_terms[0]
        }

    def _compute_domain_loss_terms(self, index: int, source: Tensor, target: Tensor) -> LossTerms:
        assert self.segment
        terms, _, as_source = self.gans[index](source, target)
        mask_loss, critic_loss = self.mask_critics[index](
            self.segment(source), self.segment(as_source)
        )
        return terms | {
            "mask": mask_loss,
            "loss": terms["loss"] + self.mask_weight * mask_loss + critic_loss,
        }


def attach_frozen_unet(
    network: SaGan, unet: str | Path | None, device: str | torch.device
) -> SaGan:
    """Return `network` on `device`, with the frozen U-Net of `unet` for its mask loss."""
    if not unet or not (bundle := Bundle(unet, device=device)).get("slice_size"):
        raise UsageError("SA-GAN needs --unet_bundle, a 2D U-Net such as plain.json trains")
    frozen = bundle.get("network").requires_grad_(False)
    network.segment = lambda slices: 1 - frozen(slices).float().softmax(1)[:, :1]
    return network.to(device)
