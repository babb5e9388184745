"""The trainer of methods whose network computes its loss terms itself."""

from typing import Any

from monai.inferers import SimpleInferer
from torch import Tensor

from shared_ops.engines.trainer import PatchTrainer
from shared_ops.runtime.device import make_autocast_context

LossTerms = dict[str, Tensor]


class JointTrainer(PatchTrainer):
    """Trains a network whose `compute_loss_terms(batch)` returns named terms, including `loss`."""

    def __init__(self, network: Any, **arguments: Any) -> None:
        overrides = {"inferer": SimpleInferer(), "loss_function": network.compute_loss_terms}
        super().__init__(network=network, **arguments | overrides)

    def _compute_loss_terms(self, batch: dict[str, Tensor]) -> LossTerms:
        with make_autocast_context(self.state.device, self.mixed_precision):
            terms = self.loss_function(batch)
        assert isinstance(terms, dict)
        return terms
