"""Errors that are shown to the user without a traceback, and functions to unwrap them."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from shared_ops.utils.image_errors import ImageError

_GPU_ALLOCATION_FAILURE = re.compile(r"(CUDA|HIP|MPS).*out of memory|CU[A-Z]+_\w*ALLOC\w*_FAILED")
_CPU_ALLOCATION_FAILURE = re.compile(r"DefaultCPUAllocator|bad_alloc|out of memory")


class UsageError(ValueError):
    """An invalid argument, bundle or datalist; the message has the cause and the remedy."""


class InsufficientMemoryError(MemoryError):
    """A failed allocation; the message names the memory (RAM or GPU) and the remedy."""


def find_memory_error(error: BaseException | None) -> InsufficientMemoryError | None:
    """Return the error to report if `error` or one of its causes is a failed allocation."""
    while error is not None:
        if isinstance(error, InsufficientMemoryError):
            return error
        # PyTorch reports most allocation failures as RuntimeError.
        message = str(error) if isinstance(error, RuntimeError) else ""
        if _GPU_ALLOCATION_FAILURE.search(message):
            return InsufficientMemoryError(
                "out of GPU memory; stop other programs that use the GPU, or pass --device cpu"
            )
        if isinstance(error, MemoryError) or _CPU_ALLOCATION_FAILURE.search(message):
            return InsufficientMemoryError(
                "out of memory (RAM); close other programs, or raise the process's memory limit"
            )
        error = error.__cause__
    return None


def find_user_error(
    error: BaseException | None,
) -> UsageError | ImageError | OSError | InsufficientMemoryError | None:
    """Return the first user-facing error in the cause chain of `error`; MONAI wraps errors."""
    cause = error
    while cause is not None and not isinstance(cause, UsageError | ImageError | OSError):
        cause = cause.__cause__
    return cause or find_memory_error(error)


def get_root_cause(error: BaseException) -> BaseException:
    """Return the last exception in the `__cause__` chain of `error`."""
    while error.__cause__:
        error = error.__cause__
    return error


@contextmanager
def unwrap_user_errors() -> Iterator[None]:
    """Replace a RuntimeError by its user-facing cause, if `find_user_error` finds one."""
    try:
        yield
    except RuntimeError as error:
        if cause := find_user_error(error):
            raise cause from None
        raise
