"""SynSeg-Net (Huo et al., 2018): a 2D segmenter trained on a CycleGAN's non-contrast CT."""

from collections.abc import Sequence

from einops import rearrange
from torch import Tensor, nn

from shared_ops.baselines.cycle_gan import CycleGan
from shared_ops.baselines.joint import LossTerms
from shared_ops.losses import SparseDiceCELoss
from shared_ops.networks import SliceUNet

_VOLUMES = "b c x y z"
_SLICES = "(b z) c x y"


class SliceSegmenter(nn.Module):
    """A `SliceUNet` over the axial slices of volumes (B, 1, X, Y, Z)."""

    def __init__(self, labels: Sequence[str], channels: Sequence[int]) -> None:
        super().__init__()
        self.slices = SliceUNet(len(labels) + 1, channels)

    def forward(self, image: Tensor) -> Tensor:
        logits = self.slices(rearrange(image, f"{_VOLUMES} -> {_SLICES}"))
        return rearrange(logits, f"{_SLICES} -> {_VOLUMES}", b=len(image))


class SynSegNet(nn.Module):
    """Trains on the batches of a `TwoPhaseLoader`. `forward` runs only the segmenter."""

    def __init__(self, coarse: SliceSegmenter, synthesis: CycleGan) -> None:
        super().__init__()
        self.coarse = coarse
        self.synthesis = synthesis
        self.supervised = SparseDiceCELoss()

    def forward(self, image: Tensor) -> Tensor:
        return self.coarse(image)

    def compute_loss_terms(self, batch: dict[str, Tensor]) -> LossTerms:
        image, label = (
            rearrange(batch[key], f"{_VOLUMES} -> {_SLICES}") for key in ("image", "label")
        )
        terms, synthetic, _ = self.synthesis(*image.chunk(2))
        segmentation = self.supervised(self.coarse.slices(synthetic), label.chunk(2)[0])
        return terms | {"segmentation": segmentation, "loss": terms["loss"] + segmentation}
