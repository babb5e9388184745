"""Train one network in several processes."""

import warnings
from collections.abc import Callable

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from shared_ops import ranks

LossFunction = Callable[[dict[str, Tensor]], dict[str, Tensor]]


class _TrainingStep(nn.Module):
    """A whole step as one call: DDP does not track submodules that are called outside it."""

    def __init__(self, network: nn.Module, compute_terms: LossFunction) -> None:
        super().__init__()
        self.network = network
        self.forward = compute_terms


def wrap_with_ddp(network: nn.Module, compute_terms: LossFunction) -> LossFunction:
    """Return `compute_terms`, wrapped so that gradients are averaged over the ranks."""
    if ranks.get_world_size() == 1:
        return compute_terms
    # The strides of pointwise kernels are ambiguous in the channels-last format.
    warnings.filterwarnings("ignore", "Grad strides do not match")
    # A cascade's first stage is never trained, and a discriminator not in every step.
    return DistributedDataParallel(
        _TrainingStep(network, compute_terms), broadcast_buffers=False, find_unused_parameters=True
    )


def average_batch_norm_statistics(network: nn.Module) -> None:
    """Average the running statistics of the batch norms in training mode over the ranks."""
    for module in network.modules() if ranks.get_world_size() > 1 else ():
        for buffer in module.buffers(recurse=False) if module.training else ():
            if buffer.is_floating_point():
                dist.all_reduce(total := buffer.double())
                buffer.copy_(total / ranks.get_world_size())
