"""Segment a generated scan."""

from pathlib import Path

from shared_ops.io.layout import PREVIEW_FILE
from shared_ops.io.reader import read_volume
from shared_ops.phantom import DESCRIPTION, paint_phantom
from shared_ops.utils.errors import UsageError
from shared_ops.workflows.segment import segment


def demo(output_dir: str | Path, device: str = "auto") -> Path:
    """Write a synthetic non-contrast CT to `output_dir`, segment it, and return the preview path.

    Raises:
        UsageError: `output_dir/phantom.nii.gz` exists and is another image.
    """
    path = Path(output_dir, "phantom.nii.gz")
    if path.exists() and read_volume(path).header["descrip"] != DESCRIPTION:
        raise UsageError(f"{path}: not written by the demo; choose another output directory")
    path.parent.mkdir(parents=True, exist_ok=True)
    paint_phantom()[0].to_filename(path)
    (result_directory,) = segment(path, output_dir, device=device).results.values()
    return result_directory / PREVIEW_FILE
