"""Segment scans with a bundle."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shared_ops import ranks
from shared_ops.bundling import Bundle
from shared_ops.bundling.shipped import ABDOMEN
from shared_ops.inputs.discovery import Inputs, convert_to_paths
from shared_ops.inputs.dry_run import write_scan_plan
from shared_ops.inputs.scans import build_entries
from shared_ops.inputs.series_selection import SeriesSelection
from shared_ops.io.layout import check_writable
from shared_ops.outputs.key_file import write_key_file
from shared_ops.runtime.device import choose_device
from shared_ops.utils.errors import UsageError, unwrap_user_errors


@dataclass(frozen=True)
class SegmentationResult:
    """The outcome of `segment`, by input path.

    Attributes:
        results: the result directory of each segmented scan.
        failures: the error message of each failed scan.
        kept: the scans in `results` whose result from a previous run was reused.
        skipped: the reason for each scan that `phase` excludes.
    """

    results: dict[Path, Path]
    failures: dict[Path, str]
    kept: set[Path]
    skipped: dict[Path, str]


def segment(
    inputs: Inputs,
    output_dir: str | Path,
    bundle: str | Path = ABDOMEN,
    device: str = "auto",
    *,
    phase: str | None = None,
    orientation: str | None = None,
    situs_inversus: bool = False,
    structures: str | Sequence[str] | None = None,
    split: bool = False,
    probabilities: bool = False,
    dicom_seg: bool = False,
    key_file: str | Path | None = None,
) -> SegmentationResult:
    """Run the `inference.json` of `bundle` on files, directories, DICOM zips and CSV lists.

    Each scan gets `output_dir/<name>/` with a mask, a preview and a report, and is added to
    `volumes.csv` and `index.html`. A failed scan does not abort the run. A repeated call processes
    only the scans that are unfinished, or whose input or settings have changed.

    Args:
        device: "auto" (a GPU if available), "cpu", "cuda" or "cuda:N".
        phase: select CT by contrast phase: "noncontrast", "contrast", "portal" or "arterial".
        orientation: axis codes, such as "LPS", for files whose header has no orientation.
        situs_inversus: accept an abdomen with the liver on the left.
        structures: the names of the structures to output (default: all).
        split, probabilities: also write a binary mask, or a probability map, per structure.
        dicom_seg: also write a DICOM Segmentation of each DICOM scan.
        key_file: the CSV file that links scan names to DICOM patient identifiers.

    Raises:
        UsageError: the bundle, an option, the device or the output directory is invalid.
    """
    options = {"phase": phase, "orientation": orientation, "situs_inversus": situs_inversus}
    output_options = {"structures": structures, "split": split, "probabilities": probabilities}
    with unwrap_user_errors():
        opened_bundle = _open_bundle(
            bundle, inputs, output_dir, device, dicom_seg=dicom_seg, **options, **output_options
        )
        # Validate the output options first: listing a DICOM export can take minutes.
        opened_bundle.get("writer")
        engine = opened_bundle.get("evaluator")
        # Before the run, which may be killed, and after it, which may replace a rejected series.
        _update_key_file(engine.entries, key_file)
        engine.run()
        _update_key_file(engine.entries, key_file)
    return SegmentationResult(engine.results, engine.failures, engine.kept, engine.skipped)


def _update_key_file(entries: Sequence[dict[str, Any]], key_file: str | Path | None) -> None:
    if key_file:
        ranks.run_on_main_process(lambda: write_key_file(entries, Path(key_file)))


def plan(
    inputs: Inputs,
    output_dir: str | Path,
    bundle: str | Path = ABDOMEN,
    device: str = "auto",
    *,
    key_file: str | Path | None = None,
    **options: Any,
) -> tuple[Path, list[SeriesSelection]]:
    """Dry run: write the scans that `segment` would select, with reasons, as a CSV input list.

    It takes the arguments of `segment`, and raises the same errors.

    Returns:
        The path of the list, `output_dir/scans.csv`, and its rows.
    """
    check_writable(Path(output_dir))
    with unwrap_user_errors():
        opened_bundle = _open_bundle(bundle, inputs, output_dir, device, **options)
        _require_config_id(opened_bundle, "series_selector", "--dry-run")
        selections = opened_bundle.get("series_selector")(inputs)
    if key_file:
        _update_key_file(build_entries(selections, inputs, Path(output_dir)), key_file)
    path = ranks.run_on_main_process(lambda: write_scan_plan(selections, inputs, Path(output_dir)))
    return path, selections


# So that `segment.plan` works whether `segment` is this module or its function.
segment.plan = plan  # type: ignore[attr-defined]


def _open_bundle(
    bundle: str | Path, inputs: Inputs, output_dir: str | Path, device: str, **options: Any
) -> Bundle:
    overrides = {config_id: value for config_id, value in options.items() if value}
    # MONAI evaluates a string that starts with $, @ or %, but never a Path.
    for config_id, value in overrides.items():
        for text in value if isinstance(value, list | tuple) else [value]:
            if str(text).startswith(("$", "@", "%")):
                raise UsageError(f"invalid {config_id} {text}: must not start with $, @ or %")
    paths = {"dataset_dir": convert_to_paths(inputs), "output_dir": Path(output_dir)}
    opened_bundle = Bundle(bundle, device=choose_device(device), **paths, **overrides)
    for config_id in overrides:
        _require_config_id(opened_bundle, config_id, f"--{config_id.replace('_', '-')}")
    return opened_bundle


def _require_config_id(bundle: Bundle, config_id: str, option: str) -> None:
    if config_id not in bundle.config:
        raise UsageError(f"{bundle.root}: this bundle does not support {option}")
