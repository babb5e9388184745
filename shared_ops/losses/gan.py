"""The losses of CDD-GAN."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from shared_ops.networks.discriminator import DiscriminatorOutput


@dataclass(frozen=True)
class CddGanLoss:
    """The losses of both networks. The fields weight the generator's terms; `cycle` 0 is DR-GAN.

    Args:
        real, identity, domain: the output is classified as real, as its subject, as its domain.
        cycle: L1 between a slice and its reconstruction from the target domain.
        similarity: L1 between output and input, which the authors' code has.
        unchanged: the same L1 for slices that stay in their source domain.
    """

    real: float
    identity: float
    domain: float
    cycle: float
    similarity: float
    unchanged: float

    def compute_generator_terms(
        self,
        batch: dict[str, Tensor],
        target_domain: Tensor,
        translated: Tensor,
        discriminator_output: DiscriminatorOutput,
        reconstructed: Tensor | None,
    ) -> dict[str, Tensor]:
        """`translated` is `batch` in `target_domain`; `reconstructed` is the round trip."""
        distances = (translated - batch["image"]).abs().mean((1, 2, 3))
        terms = {
            "real": F.softplus(-discriminator_output.real).mean(),
            "identity": F.cross_entropy(discriminator_output.identity, batch["identity"]),
            "domain": F.cross_entropy(discriminator_output.domain, target_domain),
            "similarity": distances.mean(),
            "unchanged": (distances * (target_domain == batch["domain"])).mean(),
        }
        if reconstructed is not None:
            terms["cycle"] = F.l1_loss(reconstructed, batch["image"])
        weighted = [getattr(self, name) * term for name, term in terms.items()]
        return terms | {"loss": torch.stack(weighted).sum()}

    def compute_discriminator_loss(
        self, batch: dict[str, Tensor], real: DiscriminatorOutput, fake: DiscriminatorOutput
    ) -> Tensor:
        adversarial_loss = F.softplus(-real.real).mean() + F.softplus(fake.real).mean()
        # The same weight as for the generator, or a hard identity task would dominate the features.
        identity_loss = self.identity * F.cross_entropy(real.identity, batch["identity"])
        return adversarial_loss + identity_loss + F.cross_entropy(real.domain, batch["domain"])
