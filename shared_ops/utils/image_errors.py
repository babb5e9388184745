"""The error raised for an image that cannot be used."""

from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike


class ImageError(ValueError):
    """An unusable image; the message is one line with its `path` and the `cause`."""

    def __init__(self, path: str | PathLike[str], cause: str) -> None:
        self.path = path
        self.cause = " ".join(cause.split())
        super().__init__(f"{path}: {self.cause}")

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """Support pickling, which the two-argument constructor would break."""
        return ImageError, (self.path, self.cause)


@contextmanager
def wrap_read_errors(path: str | PathLike[str]) -> Iterator[None]:
    """Convert any exception to an ImageError for `path`; decoders fail in many ways on bad data."""
    try:
        yield
    except ImageError:
        raise
    except FileNotFoundError as error:
        raise ImageError(path, "no such file") from error
    except PermissionError as error:
        raise ImageError(path, "no permission to read it") from error
    except MemoryError as error:
        raise ImageError(path, "too large for the available memory") from error
    except NotImplementedError as error:
        raise ImageError(path, f"not supported ({error})") from error
    except Exception as error:
        raise ImageError(path, f"truncated or damaged ({error})") from error
