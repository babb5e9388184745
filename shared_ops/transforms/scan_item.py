"""The keys of the dictionary that carries one scan through inference."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypedDict

from torch import Tensor

from shared_ops.images.geometry import Box, Grid
from shared_ops.io.reader import Source
from shared_ops.io.volume import Volume
from shared_ops.registration.head import Head


class ScanItem(TypedDict, total=False):
    """Each step adds keys to a copy. Mappings with `int` keys are by class index, from 1."""

    # From `find_scans`, which documents these and its other keys.
    name: str
    source: str
    identity: str
    reason: str
    redactions: Mapping[str, str]
    image: Source | Tensor  # The input; from preprocessing to postprocessing, (K, X, Y, Z).
    stamp: str  # From `InferenceEngine`: the input's file signature.

    # From `ReadScand`.
    scan: Volume
    labels: Sequence[str]  # The class names.
    truth: Volume  # The ground truth, if the item has a `label` path.

    # From `ToWorkingGridd`.
    grid: Grid
    scanned: Box  # The part of `scan` without blank slices.

    # From `ToCropsd`.
    grids: Sequence[Grid]  # One for each crop.
    is_covered: Sequence[bool]
    is_hippocampus: bool
    head: Head  # Absent if the scan is a crop.
    intracranial: Mapping[str, Any]  # Fields of the report.
    min_intensity: float
    signal_box: Box  # The part of `scan` above `min_intensity`.

    # From `add_prediction`, and updated by postprocessing.
    pred: Tensor  # `Prediction.values`; after postprocessing, (1, X, Y, Z) on the grid of `scan`.
    maps: Mapping[int, tuple[Grid, Tensor]]  # Probabilities.
    quality: Mapping[int, float]
    keep_class_indices: bool  # `ToScanGridd` must not apply its `label_ids`.
    flags: Sequence[str]  # For the report.

    # From postprocessing, optionally: the first three determine each structure's status.
    cut_off: Collection[int]
    outside_scan: Collection[int]
    review_reasons: Mapping[int, Sequence[str]]
    has_both_sides: bool  # `labels` has a `left_` and a `right_` version of each class.
