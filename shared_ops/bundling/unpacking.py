"""Open a bundle that comes as a zip."""

import os
import tempfile
from pathlib import Path, PureWindowsPath

from shared_ops.io.dicom.archives import open_checked_zip
from shared_ops.utils.errors import UsageError
from shared_ops.utils.files import compute_file_hash
from shared_ops.utils.image_errors import ImageError, wrap_read_errors

CHECKSUM_SUFFIX = ".sha256"


def unpack_bundle(path: Path) -> Path:
    """Extract the zip at `path` into the user's cache once, and return the bundle's root.

    Raises:
        UsageError: the zip is damaged, contains no bundle, or has a member outside its root.
    """
    digest = compute_file_hash(path)
    checksum = path.with_name(path.name + CHECKSUM_SUFFIX)
    if checksum.is_file() and not checksum.read_bytes().startswith(digest.encode()):
        raise UsageError(f"{path}: damaged; it does not match {checksum.name}")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "shiftseg")
    target = cache / digest[:32]
    if not target.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as temporary_directory:
            _extract_zip(path, staging := Path(temporary_directory, "staging"))
            try:
                staging.rename(target)
            except OSError:
                # Another process may have extracted it concurrently.
                if not target.exists():
                    raise
    roots = [*target.glob("configs/metadata.json"), *target.glob("*/configs/metadata.json")]
    if not roots:
        raise UsageError(f"{path}: holds no bundle")
    return roots[0].parents[1]


def _extract_zip(path: Path, directory: Path) -> None:
    try:
        archive = open_checked_zip(path)
        for name in map(PureWindowsPath, archive.namelist()):
            if name.anchor or ".." in name.parts:
                raise ImageError(path, f"its file {name.as_posix()} would lie outside the bundle")
        directory.mkdir()
        with wrap_read_errors(path):
            archive.extractall(directory)
    except ImageError as error:
        raise UsageError(str(error)) from error
