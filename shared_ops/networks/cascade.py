"""Both stages as one network, so that one weights file holds the whole model."""

from torch import Tensor, nn


class Cascade(nn.Module):
    """The coarse network and the refiner; `CascadeInferer` runs them in sequence.

    `forward` selects the stage by the input's channel count, so that an export contains both: 1
    (image) gives the coarse logits, and 2 (image and prior) the refiner's logit.
    """

    def __init__(self, coarse: nn.Module, refiner: nn.Module) -> None:
        super().__init__()
        self.coarse = coarse
        self.refiner = refiner

    def forward(self, inputs: Tensor) -> Tensor:
        if inputs.shape[1] == 1:
            return self.coarse(inputs)
        return self.refiner(inputs)
