"""Decode compressed pixel data in a subprocess, since a damaged JPEG can crash the decoder."""

import os
import pickle
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from pydicom import Dataset

Decoder = Callable[["Dataset", list[int]], Iterable[np.ndarray]]
# libjpeg prints these and returns wrong pixels. Fewer than 10 extraneous bytes are harmless.
_CORRUPTION_MESSAGE = re.compile(rb"Corrupt JPEG data: (?!\d extraneous)|Premature end")


@contextmanager
def start_decoder() -> Iterator[Decoder]:
    """Yield a function that decodes the frames of a dataset at a list of indices.

    That function raises ValueError for corrupt data, and NotImplementedError for an unsupported
    transfer syntax.
    """
    from pydicom.pixels import iter_pixels

    with ExitStack() as stack:
        worker_log = stack.enter_context(tempfile.TemporaryFile())

        @cache
        def get_worker() -> Any:
            pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": worker_log}
            stack.enter_context(suppress(BrokenPipeError))
            return stack.enter_context(subprocess.Popen([sys.executable, "-P", __file__], **pipes))

        def decode(dataset: "Dataset", indices: list[int]) -> Iterable[np.ndarray]:
            if not (syntax := dataset.file_meta.TransferSyntaxUID).is_compressed:
                return iter_pixels(dataset, indices=indices)
            if not _has_decoder(syntax):
                raise NotImplementedError(
                    f"there is no decoder for the transfer syntax {syntax.name}"
                )
            start = worker_log.tell()
            try:
                pickle.dump((dataset, indices), get_worker().stdin)
                get_worker().stdin.flush()
                frames = pickle.load(get_worker().stdout)
            except (EOFError, BrokenPipeError):
                frames = None
            worker_log.seek(start)
            if _CORRUPTION_MESSAGE.search(worker_log.read()) or frames is None:
                raise ValueError(f"its pixel data cannot be decoded as {syntax.name}")
            return frames

        yield decode


def _has_decoder(syntax: Any) -> bool:
    from pydicom.pixels import get_decoder

    try:
        return get_decoder(syntax).is_available
    except NotImplementedError:
        return False


def _serve_requests() -> None:
    from pydicom import uid
    from pydicom.pixels import iter_pixels

    # The decoders also print to stdout, so redirect that and reply on a duplicate descriptor.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        dataset, indices = pickle.load(sys.stdin.buffer)
        if dataset.file_meta.TransferSyntaxUID == uid.JPEGExtended12Bit:
            # pydicom does not pass this transfer syntax to GDCM, which reads the process and the
            # precision from the JPEG stream itself.
            dataset.file_meta.TransferSyntaxUID = uid.JPEGBaseline8Bit
        pickle.dump(list(iter_pixels(dataset, indices=indices)), replies)
        replies.flush()


if __name__ == "__main__":
    _serve_requests()
