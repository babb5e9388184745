"""The trainer of CDD-GAN."""

from typing import Any

import torch
from monai.inferers import SimpleInferer
from torch import Tensor, nn

from shared_ops.engines.trainer import PatchTrainer
from shared_ops.losses.gan import CddGanLoss
from shared_ops.runtime.device import make_autocast_context


class GanTrainer(PatchTrainer):
    """Trains a `Gan` on batches of `image`, `domain` and `identity`.

    Each network gets gradients only from its loss, so one optimiser steps both.

    Args:
        noise: the standard deviation of the decoder's noise.
        discriminator_interval: steps between updates of the discriminator.
    """

    network: Any

    def __init__(
        self, loss_function: CddGanLoss, noise: float, discriminator_interval: int, **arguments: Any
    ) -> None:
        super().__init__(
            inferer=SimpleInferer(),
            loss_function=loss_function.compute_generator_terms,
            **arguments,
        )
        self.losses = loss_function
        self.noise = noise
        self.interval = discriminator_interval

    @property
    def exported_network(self) -> nn.Module:
        return self.network.generator

    def _compute_loss_terms(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        generator = self.network.generator
        discriminator = self.network.discriminator
        image = batch["image"]
        source_domain = batch["domain"]
        target_domain = torch.randint_like(source_domain, generator.domains)
        noise = self.noise * torch.randn(
            len(source_domain), generator.noise, device=source_domain.device
        )
        with make_autocast_context(self.state.device, self.mixed_precision):
            translated = generator(image, target_domain, noise).float()
            reconstructed = (
                generator(translated, source_domain, noise).float() if self.losses.cycle else None
            )
            discriminator_output = discriminator.requires_grad_(False)(translated, target_domain)
        terms = self.losses.compute_generator_terms(
            batch, target_domain, translated, discriminator_output, reconstructed
        )
        if (self.state.iteration - 1) % self.interval:
            return terms
        # A new context, since autocast keeps the frozen copies of the weights until it ends.
        with make_autocast_context(self.state.device, self.mixed_precision):
            real = discriminator.requires_grad_(True)(image, source_domain)
            fake = discriminator(translated.detach(), target_domain)
        loss = self.losses.compute_discriminator_loss(batch, real, fake)
        return terms | {"discriminator": loss, "loss": terms["loss"] + loss}
