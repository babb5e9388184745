"""Recognize image files by their extension, list them, and detect changes to them."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

NIFTI_SUFFIXES = (".nii.gz", ".nii")
PAIR_HEADER_SUFFIXES = (".hdr.gz", ".hdr")
PAIR_DATA_SUFFIXES = (".img.gz", ".img")
MGH_SUFFIXES = (".mgz", ".mgh.gz", ".mgh")
_ITK_SUFFIXES = (".nrrd", ".nhdr", ".mha", ".mhd")
IMAGE_SUFFIXES = (*NIFTI_SUFFIXES, *PAIR_HEADER_SUFFIXES, *MGH_SUFFIXES, *_ITK_SUFFIXES)
# Volume formats without a reader. These files are reported as errors, not skipped silently.
UNSUPPORTED_SUFFIXES = (
    *(".mnc", ".mnc.gz", ".par", ".brik", ".brik.gz", ".mif", ".mif.gz", ".gipl", ".gipl.gz"),
    *(".vmr", ".nii.bz2", ".nii.xz", ".nii.zst", ".nrrd.gz", ".mha.gz", ".dcm.gz", ".dcm.bz2"),
)
ZIP_SUFFIX = ".zip"
# nnU-Net appends the channel index to each image name.
FIRST_CHANNEL = "_0000"


def get_stem(path: Path) -> str:
    """Return the file name of `path` without its image, zip or DICOM extension."""
    suffix = next(filter(path.name.lower().endswith, (*IMAGE_SUFFIXES, ZIP_SUFFIX, ".dcm")), "")
    return path.name[: len(path.name) - len(suffix)]


def is_image_name(name: str) -> bool:
    """Return whether `name` has the extension of a volume format; DICOM is not detected by name."""
    return name.lower().endswith(IMAGE_SUFFIXES)


def _find_sibling(
    path: Path, path_suffixes: tuple[str, ...], sibling_suffixes: tuple[str, ...]
) -> Path | None:
    path_suffix = next(filter(path.name.lower().endswith, path_suffixes), None)
    if path_suffix is None:
        return None
    # Prefer the letter case of `path`, then uncompressed files.
    suffixes = [*reversed(sibling_suffixes), *map(str.upper, reversed(sibling_suffixes))]
    suffixes.sort(key=lambda suffix: suffix[-1].isupper() != path.name[-1].isupper())
    candidates = (path.with_name(path.name[: -len(path_suffix)] + suffix) for suffix in suffixes)
    return next(filter(Path.is_file, candidates), None)


def get_pair_data_path(path: Path) -> Path | None:
    """Return the existing .img file of the .hdr file `path`; otherwise None."""
    return _find_sibling(path, PAIR_HEADER_SUFFIXES, PAIR_DATA_SUFFIXES)


def get_canonical_path(path: Path) -> Path:
    """Return the .hdr file if `path` is the .img file of a pair; otherwise `path`."""
    return _find_sibling(path, PAIR_DATA_SUFFIXES, PAIR_HEADER_SUFFIXES) or path


def is_zip(path: Path) -> bool:
    return path.name.lower().endswith(ZIP_SUFFIX) and path.is_file()


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _raise_walk_error(error: OSError) -> None:
    """By default `os.walk` skips an unreadable directory, and a cohort would seem complete."""
    raise error


def walk_files(
    directory: Path, on_error: Callable[[OSError], None] = _raise_walk_error
) -> Iterator[str]:
    """Yield the relative POSIX path of each non-hidden file under `directory`, in a fixed order.

    Args:
        on_error: called for a directory that cannot be listed. The default raises the OSError.
    """
    for parent, subdirectories, names in os.walk(directory, onerror=on_error, followlinks=True):
        resolved = Path(parent).resolve()
        prefix = Path(parent).relative_to(directory).parts
        subdirectories[:] = [
            name
            for name in sorted(subdirectories)
            if not is_hidden(name) and not resolved.is_relative_to((resolved / name).resolve())
        ]
        yield from ("/".join([*prefix, name]) for name in sorted(names) if not is_hidden(name))


def find_image_files(directory: Path) -> list[Path]:
    """Return the sorted paths of the files with one of `IMAGE_SUFFIXES` under `directory`."""
    return sorted(directory / name for name in walk_files(directory) if is_image_name(name))


def get_file_signature(path: Path) -> tuple[int, int, int]:
    """Return the size, mtime and ctime of `path`; ctime detects a copy that preserves mtime."""
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
