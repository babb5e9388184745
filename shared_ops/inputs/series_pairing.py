"""Choose a non-contrast and a contrast series in each DICOM study."""

import os
from collections.abc import Sequence
from pathlib import Path

from shared_ops import ranks
from shared_ops.inputs.discovery import DiscoveredInput, discover_inputs
from shared_ops.inputs.redaction import build_redactor
from shared_ops.inputs.series_selection import PhaseEstimator, SeriesSelection, SeriesSelector
from shared_ops.io.files import get_stem
from shared_ops.utils.types import PHASES, Case

# In order of preference. The teacher was trained on the portal phase.
_CANDIDATE_PHASES = (["noncontrast"], ["portal", "contrast"])


def find_series_pairs(
    path: Path, phase_estimator: PhaseEstimator
) -> tuple[list[Case], dict[Path, str]]:
    """Return the pairs in a directory or zip, and the cause for each study without a pair.

    A cause is keyed by the path of the study's best-ranked series.
    """
    inputs = ranks.run_on_main_process(lambda: discover_inputs(path))
    studies = [study for study in inputs if not isinstance(study, Path)]

    def select_pair(study: DiscoveredInput) -> list[SeriesSelection]:
        return [_select_series(study, phases, phase_estimator) for phases in _CANDIDATE_PHASES]

    pairs = []
    unpaired = {}
    for selections in ranks.distributed_map(select_pair, studies, "Pairing series"):
        if rejected := next((selection for selection in selections if not selection.used), None):
            unpaired[Path(rejected.source)] = rejected.reason
            continue
        paths = [os.fspath(selection.source) for selection in selections]
        name = get_stem(build_redactor(selections).redact_path(Path(os.path.commonpath(paths))))
        reason = "; ".join(selection.reason for selection in selections)
        pairs.append(dict(zip(PHASES, paths, strict=True)) | {"name": name, "reason": reason})
    return pairs, unpaired


def _select_series(
    study: DiscoveredInput, phases: Sequence[str], phase_estimator: PhaseEstimator
) -> SeriesSelection:
    """Return the best series of the first of `phases` that has one, or else a rejected series."""
    for phase in phases:
        selections = SeriesSelector("CT", phase, phase_estimator).select_scans(study)
        if used := [selection for selection in selections if selection.used]:
            return used[0]
    return selections[0]
