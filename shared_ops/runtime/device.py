"""Select the device and the precision at which networks run."""

import os
import re
from functools import cache

import torch
from torch import nn

from shared_ops.ranks import get_local_gpu_index
from shared_ops.utils.errors import UsageError

FLOAT32_VARIABLE = "SHIFTSEG_FLOAT32"


def choose_device(name: str | torch.device = "auto") -> torch.device:
    """Return the validated device `name`; "auto" is this process's GPU, or else the CPU."""
    if name == "auto":
        name = f"cuda:{get_local_gpu_index()}" if torch.cuda.is_available() else "cpu"
    return validate_device(name)


def validate_device(name: str | torch.device) -> torch.device:
    """Return the device `name`, and disable TF32 if float32 is forced.

    Raises:
        UsageError: `name` is not cpu, cuda or cuda:N, or that GPU does not exist.
    """
    if not re.fullmatch(r"cpu|cuda(:\d+)?", str(name)):
        raise UsageError(f"unknown device {name!r}; use cpu, cuda or cuda:N")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise UsageError(
            f"device {name} is not available: this machine has {torch.cuda.device_count()} GPUs"
        )
    _disable_tf32_if_float32_forced()
    return device


def is_float32_forced() -> bool:
    return os.environ.get(FLOAT32_VARIABLE) == "1"


def _disable_tf32_if_float32_forced() -> None:
    """cuDNN defaults to TF32, with a 10-bit mantissa. The flags also cover backward passes."""
    if is_float32_forced():
        torch.backends.cudnn.allow_tf32 = False
        torch.backends.cuda.matmul.allow_tf32 = False


@cache
def get_fastest_dtype(device: torch.device) -> torch.dtype:
    """Return bfloat16 if `device` supports it natively, else float16 (GPU) or float32 (CPU)."""
    if is_float32_forced():
        return torch.float32
    if device.type == "cuda":
        with torch.cuda.device(device):  # is_bf16_supported queries the current device
            is_native = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if is_native else torch.float16
    if device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16"):
        return torch.bfloat16
    return torch.float32


def make_autocast_context(device: torch.device, mixed_precision: bool = True) -> torch.autocast:
    """Return an autocast context for `get_fastest_dtype`. MONAI's `amp` covers only CUDA."""
    _disable_tf32_if_float32_forced()
    dtype = get_fastest_dtype(device)
    if mixed_precision and dtype != torch.float32:
        return torch.autocast(device.type, dtype)
    return torch.autocast(device.type, enabled=False)


def move_to_device(network: nn.Module, device: str | torch.device) -> nn.Module:
    """Move `network` to `device` in place, with its 3D kernels in channels-last format."""
    for parameter in network.to(device).parameters():
        # Not in 2D, which gains little, and where oneDNN corrupts memory on very narrow layers.
        if parameter.ndim == 5:
            parameter.data = parameter.data.contiguous(memory_format=torch.channels_last_3d)
    return network
