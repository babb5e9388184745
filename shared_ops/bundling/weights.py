"""Weights files: flat state dicts of tensors, stored as float16."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shared_ops import ranks
from shared_ops.runtime.device import move_to_device
from shared_ops.runtime.network_optimization import fold_batch_norm, prefer_onednn
from shared_ops.utils.errors import UsageError

Weights = dict[str, Tensor]


def read_tensors(path: str | Path) -> dict[str, Any]:
    """Read a dict of tensors and primitives, without running code. Raises UsageError if invalid."""
    if not Path(path).is_file():
        raise UsageError(f"{path}: no such file")
    try:
        return dict(torch.load(path, map_location="cpu", weights_only=True))
    except Exception as error:  # Unpickling arbitrary bytes can fail in any way.
        raise UsageError(f"{path}: damaged, or not a file of tensors only") from error


def read_weights(path: str | Path) -> Weights:
    weights = read_tensors(path)
    if not all(isinstance(value, Tensor) for value in weights.values()):
        raise UsageError(f"{path}: not a flat state dict, as a bundle's models/model.pt is")
    return weights


def save_atomically(content: object, path: Path) -> None:
    """`torch.save` that leaves either the old file or the new one, even if it is interrupted."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_suffix(f".{ranks.get_rank()}.partial")
    torch.save(content, temporary_path)
    temporary_path.replace(path)


def load_state_dict_checked(
    network: nn.Module, weights: Mapping[str, Tensor], source: str | Path
) -> nn.Module:
    """Load `weights` from `source`. Raises UsageError if a name or a shape differs."""
    expected = {name: tuple(tensor.shape) for name, tensor in network.state_dict().items()}
    actual = {name: tuple(tensor.shape) for name, tensor in weights.items()}
    mismatches = [name for name in expected | actual if expected.get(name) != actual.get(name)]
    if mismatches:
        name = mismatches[0]
        raise UsageError(
            f"{source}: the weights do not fit the network in {len(mismatches)} tensors; {name} is "
            f"{actual.get(name, 'absent')} there and {expected.get(name, 'absent')} in the config"
        )
    network.load_state_dict(weights)
    return network


def load_weights(network: nn.Module, path: str | Path) -> nn.Module:
    """Return `network` with the weights at `path`."""
    return load_state_dict_checked(network, read_weights(path), path)


def load_inference_network(
    network: nn.Module, weights: str | Path, device: str | torch.device
) -> nn.Module:
    """Return `network` with the file `weights` loaded, ready for inference on `device`."""
    return prefer_onednn(
        move_to_device(fold_batch_norm(load_weights(network, weights).eval()), device)
    )


def convert_for_storage(weights: Mapping[str, Tensor]) -> Weights:
    """Return `weights` on the CPU, as float16 wherever their values fit it."""

    def convert_tensor(tensor: Tensor) -> Tensor:
        fits_float16 = tensor.is_floating_point() and bool(tensor.half().isfinite().all())
        return (tensor.half() if fits_float16 else tensor).cpu().contiguous()

    return {name: convert_tensor(tensor.detach()) for name, tensor in weights.items()}


def extract_submodule_state(weights: Mapping[str, Tensor], name: str) -> Weights:
    """Return the weights of the submodule `name`."""
    prefix = f"{name}."
    return {
        key.removeprefix(prefix): value for key, value in weights.items() if key.startswith(prefix)
    }


def merge_state_dicts(parts: Mapping[str, Weights]) -> Weights:
    """Return the weights of a network whose submodules are `parts`."""
    return {
        f"{name}.{key}": value for name, weights in parts.items() for key, value in weights.items()
    }


def compute_weights_hash(weights: Mapping[str, Tensor]) -> str:
    """Return a SHA-256 of the names and values, which is independent of the file."""
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(name.encode())
        digest.update(weights[name].numpy().tobytes())
    return digest.hexdigest()
