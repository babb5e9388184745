"""Match predicted masks with their ground truth and their scans, by name."""

from collections.abc import Collection, Sequence
from functools import cache
from pathlib import Path

from shared_ops.io import layout
from shared_ops.io.files import FIRST_CHANNEL, find_image_files, get_stem
from shared_ops.io.tables import read_table
from shared_ops.outputs.cohort_tables import read_failures
from shared_ops.outputs.result_ownership import get_report_identity
from shared_ops.utils.errors import UsageError
from shared_ops.utils.image_errors import ImageError

# By scan name: the predicted and the ground truth mask.
Pairs = dict[str, tuple[Path, Path]]


def _find_label_maps(directory: Path) -> list[Path]:
    """Return the image files in `directory`, but only the mask of each shiftseg result.

    In an output directory, files that are not masks of its scans are ignored.
    """
    files = find_image_files(directory)
    masks = {file for file in files if file.name == layout.get_mask_filename(file.parent.name)}
    if (directory / layout.MANIFEST_FILE).is_file():
        return [file for file in files if file in masks and file.parent.parent == directory]
    return [file for file in files if file in masks or not layout.is_result(file)]


def _get_scan_name(mask: Path) -> str:
    return get_stem(mask).removesuffix(layout.MASK_SUFFIX)


def _index_masks_by_name(path: Path) -> dict[str, Path]:
    masks: dict[str, Path] = {}
    for file in _find_label_maps(path) if path.is_dir() else [path]:
        if (other := masks.setdefault(_get_scan_name(file), file)) != file:
            raise ImageError(file, f"has the same name as {other}, so neither can be paired")
    if not masks or not path.exists():
        raise ImageError(path, "contains no NIfTI masks" if path.exists() else "no such file")
    return masks


def pair_files(predicted: Path, ground_truth: Path) -> tuple[Pairs, list[Path]]:
    """Return the mask pairs by scan name, and the ground truth masks without a prediction.

    Args:
        predicted, ground_truth: each a mask file or a directory of masks.

    Raises:
        ImageError: a path has no masks, a name is ambiguous, or a prediction has no ground truth.
    """
    predicted_masks = _index_masks_by_name(predicted)
    true_masks = _index_masks_by_name(ground_truth)
    if len(predicted_masks) == 1 and ground_truth.is_file():
        return {name: (path, ground_truth) for name, path in predicted_masks.items()}, []
    for name, path in predicted_masks.items():
        if name not in true_masks:
            raise ImageError(path, f"no true mask named {name} in {ground_truth}")
    pairs = {name: (path, true_masks[name]) for name, path in predicted_masks.items()}
    return pairs, [path for name, path in true_masks.items() if name not in predicted_masks]


def drop_failed_scans(
    predicted: Path, pairs: Pairs, unmatched: Sequence[Path]
) -> tuple[Pairs, list[Path], dict[str, str]]:
    """Return the result of `pair_files` without the scans that failed in the latest run.

    The third value has their causes by name, whether or not an earlier run left a mask.
    """
    read_causes = cache(read_failures)
    failures = {}
    for name, (mask, _) in pairs.items():
        if layout.is_result(mask) and (report := layout.read_report(mask.parent)):
            causes = read_causes(mask.resolve().parents[1])
            if cause := causes.get(report["source"]) or causes.get(get_report_identity(report)):
                failures[name] = cause
    unmatched_by_name = {_get_scan_name(path): path for path in unmatched}
    if (predicted / layout.MANIFEST_FILE).is_file():
        for row in read_table(predicted / layout.VOLUMES_FILE):
            if row["status"] == "failed" and unmatched_by_name.pop(row["scan"], None):
                failures[row["scan"]] = row["cause"]
    usable_pairs = {name: pair for name, pair in pairs.items() if name not in failures}
    return usable_pairs, list(unmatched_by_name.values()), failures


def read_predicted_label_names(masks: Sequence[Path]) -> dict[int, str]:
    """Return the label names by id from the reports of `masks`; {} if they have no reports.

    Raises:
        UsageError: the reports have different label sets.
    """
    reports = [layout.read_report(mask.parent) for mask in masks if layout.is_result(mask)]
    tables = [report["structures"] for report in reports if report]
    label_sets = [{row["label"]: row["structure"] for row in table} for table in tables]
    if any(names != label_sets[0] for names in label_sets):
        raise UsageError("label sets differ among the predicted masks; score them separately")
    return label_sets[0] if label_sets else {}


def match_images_by_name(images: Path, names: Collection[str]) -> dict[str, Path]:
    """Return the scans in the directory `images` by name, or that one scan for all `names`.

    Raises:
        ImageError: the directory has image files, but none for one of `names`.
    """
    files = find_image_files(images) if images.is_dir() else []
    images_by_name = {get_stem(file).removesuffix(FIRST_CHANNEL): file for file in files}
    if files and (missing := set(names) - images_by_name.keys()):
        raise ImageError(images, f"has no scan named {min(missing)}")
    return images_by_name or dict.fromkeys(names, images)
