"""Access the files in a directory or a zip through one interface, without extracting the zip."""

import io
from functools import lru_cache
from pathlib import Path
from typing import IO
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile

from shared_ops.io.files import get_file_signature, is_hidden, is_zip
from shared_ops.utils.image_errors import ImageError, wrap_read_errors

MAX_FILE_BYTES = 2**31
# CT data compresses by a factor of about 3.
MAX_ZIP_RATIO = 100
_ENCRYPTED = 1


def open_checked_zip(path: Path) -> ZipFile:
    """Open the zip file `path`; the result is cached and must not be closed.

    Raises:
        ImageError: it is damaged or encrypted, uses a compression other than Deflate, or its
            declared sizes exceed `MAX_FILE_BYTES` or `MAX_ZIP_RATIO`.
    """
    return _open_cached_zip(path, get_file_signature(path))


@lru_cache(maxsize=1)
def _open_cached_zip(path: Path, signature: tuple[int, ...]) -> ZipFile:
    """Cached, since listing a large export takes longer than reading one of its series."""
    with wrap_read_errors(path):
        archive = ZipFile(path)
    for member in archive.infolist():
        if member.file_size > MAX_FILE_BYTES:
            cause = f"has {member.file_size:,} bytes, past the limit of {MAX_FILE_BYTES:,}"
            raise ImageError(path, f"{member.filename} {cause}")
        if member.flag_bits & _ENCRYPTED or member.compress_type not in (ZIP_STORED, ZIP_DEFLATED):
            raise ImageError(path, "encrypted, or not compressed with Deflate; extract it")
    total_bytes = sum(member.file_size for member in archive.infolist())
    if total_bytes > max(MAX_FILE_BYTES, MAX_ZIP_RATIO * path.stat().st_size):
        raise ImageError(
            path,
            f"expands to {total_bytes:,} bytes, past the limit of {MAX_ZIP_RATIO} times its size",
        )
    return archive


class Archive:
    """The files in `root`, a directory or a zip file, accessed by their relative names."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._zip = open_checked_zip(root) if is_zip(root) else None

    def list_members(self) -> list[str]:
        """Return the names of the non-hidden files in a zip; an empty list for a directory."""
        names = dict.fromkeys(self._zip.namelist() if self._zip else ())
        return [name for name in names if not name.endswith("/") and not _is_hidden_member(name)]

    def open(self, name: str) -> IO[bytes]:
        if self._zip:
            return io.BufferedReader(self._zip.open(name))  # type: ignore[type-var]
        path = self.root / name
        # Opening a named pipe would block indefinitely.
        return path.open("rb") if path.is_file() or not path.exists() else io.BytesIO()

    def get_display_path(self, name: str) -> Path:
        """Return the path of `name` for messages; for a zip member, that path does not exist."""
        return self.root.joinpath(*split_member_path(name)) if self._zip else self.root / name

    def get_file_signature(self, name: str) -> tuple[int, ...]:
        """Return the size of `name` in bytes, followed by its CRC or its timestamps."""
        if self._zip:
            return (member := self._zip.getinfo(name)).file_size, member.CRC
        return get_file_signature(self.root / name)


def split_member_path(member: str) -> list[str]:
    """Return the path components of a zip `member`, without "", "." and ".."."""
    return [part for part in member.replace("\\", "/").split("/") if part not in ("", ".", "..")]


def _is_hidden_member(member: str) -> bool:
    return any(map(is_hidden, split_member_path(member)))
