"""The Muon optimiser for convolutional networks."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

# Jordan et al. (2024): five steps of this polynomial bring singular values close to 1.
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)


def orthogonalise_matrices(matrices: Sequence[Tensor]) -> list[Tensor]:
    """Return the `matrices` with their singular values moved close to 1.

    The iteration runs on the Gram matrix of the shorter side, which for a convolution is 27 times
    smaller than the matrix itself, batched by size, to save a GPU's kernel launches.
    """
    wide = [matrix.T if matrix.shape[0] > matrix.shape[1] else matrix for matrix in matrices]
    results: dict[int, Tensor] = {}
    for size in {len(matrix) for matrix in wide}:
        indices = [index for index, matrix in enumerate(wide) if len(matrix) == size]
        factors = _compute_inverse_roots(
            torch.stack([wide[index] @ wide[index].T for index in indices])
        )
        results |= {
            index: factor @ wide[index] for index, factor in zip(indices, factors, strict=True)
        }
    return [
        results[index] if wide[index] is matrix else results[index].T
        for index, matrix in enumerate(matrices)
    ]


def _compute_inverse_roots(grams: Tensor) -> Tensor:
    a, b, c = _NEWTON_SCHULZ
    trace = grams.diagonal(dim1=1, dim2=2).sum(1).add_(1e-24).view(-1, 1, 1)
    grams = grams / trace
    total = torch.eye(grams.shape[1], device=grams.device) * trace.rsqrt()
    for _ in range(5):
        factor = torch.baddbmm(grams, grams, grams, beta=b, alpha=c)
        factor.diagonal(dim1=1, dim2=2).add_(a)
        grams = factor @ grams @ factor
        total = factor @ total
    return total


class Muon(torch.optim.AdamW):
    """Orthogonalised momentum for hidden weights; AdamW for biases, norms and output layers.

    `torch.optim.Muon` takes only 2D weights and computes in bfloat16, which most CPUs emulate.

    Args:
        network: its pointwise convolutions count as output layers.
        lr: of the hidden weights, scaled so that a step has the size of AdamW's.
        adam_ratio: the rate of all other parameters, as a multiple of `lr`.
    """

    def __init__(
        self, network: nn.Module, lr: float, adam_ratio: float, weight_decay: float, momentum: float
    ) -> None:
        hidden: list[Tensor] = []
        adam_parameters: list[Tensor] = []
        for parameter in network.parameters():
            is_hidden = parameter.ndim == 2 or parameter.shape[2:].numel() > 1
            (hidden if is_hidden else adam_parameters).append(parameter)
        groups: list[dict[str, Any]] = [
            {"params": hidden, "lr": lr, "weight_decay": weight_decay, "momentum": momentum},
            {"params": adam_parameters, "lr": lr * adam_ratio, "weight_decay": 0.0},
        ]
        super().__init__(groups, betas=(0.9, 0.99))

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> Any:
        group = self.param_groups[0]
        weights = [weight for weight in group["params"] if weight.grad is not None]
        if weights:
            self._step_hidden(weights, group["lr"], group["weight_decay"], group["momentum"])
        return super().step(closure)

    def _step_hidden(self, weights: list[Any], lr: Any, decay: float, momentum: float) -> None:
        """`lr` is a tensor if the step is captured in a CUDA graph."""
        for weight in weights:
            if not self.state[weight]:
                # AdamW expects a step count in every state that it loads.
                self.state[weight].update(step=torch.zeros(()), velocity=torch.zeros_like(weight))
        gradients = [weight.grad for weight in weights]
        velocities = [self.state[weight]["velocity"] for weight in weights]
        torch._foreach_lerp_(velocities, gradients, 1 - momentum)
        torch._foreach_lerp_(gradients, velocities, momentum)
        torch._foreach_mul_(weights, 1 - lr * decay)
        steps = orthogonalise_matrices([gradient.flatten(1) for gradient in gradients])
        torch._foreach_mul_(steps, lr)
        for weight, step in zip(weights, steps, strict=True):
            weight.sub_(step.reshape(weight.shape), alpha=0.2 * max(step.shape) ** 0.5)
            # AdamW skips parameters without a gradient.
            weight.grad = None
