"""Distribute work among the processes of torchrun. All functions also work in a single process."""

import gc
import os
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from tqdm import tqdm

Argument = TypeVar("Argument")
Result = TypeVar("Result")
# Other ranks wait while rank 0 validates or trains; torchrun terminates all if one fails.
_COLLECTIVE_TIMEOUT = timedelta(days=7)
# True until `join`, so that a process group that the caller created is not used for sharding.
_is_single_process = True


def join() -> None:
    """Initialise the process group under torchrun. All ranks must then make the same calls."""
    global _is_single_process
    if dist.is_torchelastic_launched() and not dist.is_initialized():
        if torch.cuda.is_available():
            torch.cuda.set_device(get_local_gpu_index())
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
        dist.init_process_group(backend, timeout=_COLLECTIVE_TIMEOUT)
    _is_single_process = not dist.is_torchelastic_launched()


def leave() -> None:
    """Wait for all ranks and destroy the process group, if `join` initialised one."""
    if dist.is_torchelastic_launched() and dist.is_initialized():
        wait_for_all_ranks()
        # Gloo's threads exit only with the group's last reference (PyTorch 2.13). If one frees a
        # tensor during interpreter shutdown, the process aborts: pytorch/pytorch#179291.
        gc.collect()
        dist.destroy_process_group()
        time.sleep(0.2)


def get_local_gpu_index() -> int:
    """Return this process's GPU index; ranks share GPUs if there are more ranks than GPUs."""
    return int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count()


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() and not _is_single_process else 1


def get_rank() -> int:
    return dist.get_rank() if get_world_size() > 1 else 0


def is_main_process() -> bool:
    return get_rank() == 0


def all_gather(value: Result) -> list[Result]:
    """Return the picklable `value` of every process, in rank order."""
    values: list[Any] = [value] * get_world_size()
    if get_world_size() > 1:
        dist.all_gather_object(values, value)
    return values


def wait_for_all_ranks() -> None:
    if get_world_size() > 1:
        dist.barrier()


def run_on_main_process(function: Callable[[], Result]) -> Result:
    """Call `function` on rank 0, with a world size of 1, and return its result on every rank."""
    global _is_single_process
    result: Any = None
    if is_main_process():
        was_single_process = _is_single_process
        _is_single_process = True
        try:
            result = function()
        finally:
            _is_single_process = was_single_process
    return all_gather(result)[0]


def distributed_map(
    function: Callable[[Argument], Result], items: Sequence[Argument], description: str
) -> list[Result]:
    """Apply `function` to `items`, sharded by rank; return all results in order on every rank.

    `description` labels the progress bar.
    """
    world_size = get_world_size()
    local_items = items[get_rank() :: world_size]
    is_hidden = None if is_main_process() else True
    progress = tqdm(local_items, description, leave=False, disable=is_hidden, delay=1)
    results_by_rank = all_gather([function(item) for item in progress])
    return [results_by_rank[i % world_size][i // world_size] for i in range(len(items))]
