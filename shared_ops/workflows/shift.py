"""Test for a domain shift between two cohorts of T1 scans."""

import tempfile
from pathlib import Path

from shared_ops import __version__
from shared_ops.adaptation.domain_shift import DomainShiftResult, measure_domain_shift
from shared_ops.inputs.discovery import Inputs
from shared_ops.inputs.redaction import find_replacements
from shared_ops.io import layout
from shared_ops.io.pseudonyms import redact_strings
from shared_ops.runtime.device import choose_device
from shared_ops.utils.errors import UsageError, unwrap_user_errors

SHIFT_FORMAT = 1


def shift(
    cohort_a: Inputs, cohort_b: Inputs, output_dir: str | Path | None = None, device: str = "auto"
) -> DomainShiftResult:
    """Train `domain_classifier` on half of each cohort's subjects, and test it on the others.

    Args:
        cohort_a, cohort_b: crops, head scans, or directories of them.
        output_dir: if set, `report.json` is written there.

    Raises:
        UsageError: a cohort has no usable scan, or `device` or `output_dir` is invalid.
    """
    torch_device = choose_device(device)
    if output_dir:
        _check_output_directory(Path(output_dir))
    with unwrap_user_errors(), tempfile.TemporaryDirectory(prefix="shiftseg-") as work_directory:
        cohorts = {"A": cohort_a, "B": cohort_b}
        result = measure_domain_shift(cohorts, Path(work_directory), torch_device)
    if output_dir:
        _write_report(result, Path(output_dir))
    return result


def _check_output_directory(directory: Path) -> None:
    layout.check_writable(directory)
    path = directory / layout.REPORT_FILE
    if path.exists() and not layout.read_report(directory, "shift_format"):
        raise UsageError(f"{path}: would be replaced; choose another output directory")


def _write_report(result: DomainShiftResult, directory: Path) -> None:
    report = {
        "shift_format": SHIFT_FORMAT,
        "shiftseg": __version__,
        "verdict": result.verdict,
        "subjects": result.subjects,
        "failures": redact_strings(result.failures, find_replacements(list(result.failures))),
    }
    if result.classification:
        report |= result.classification.get_report_fields()
    with layout.atomic_directory(directory, directory) as staging_directory:
        layout.write_report(staging_directory, report)
