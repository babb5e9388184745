"""Reject a scan on the evidence of the coarse prediction: it is flipped, or it shows no abdomen."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from shared_ops.inferers.coarse import CheckInput, OrganStatistics
from shared_ops.inferers.prediction import InputRejectedError, MirroredInputError
from shared_ops.tasks.abdomen.locator import MIN_CONFIDENT_EXTENT_MM, NoAbdomenError

_MIN_ORGAN_ML = 3
_MIN_ORGAN_COUNT = 2
# An organ's weight in the recognised fraction rises from 0 to 1 over this range of confidence.
_CONFIDENCE_RANGE = (0.7, 0.95)
# The liver alone gives more.
_MIN_RECOGNISED_FRACTION = 0.05
# A flipped view must reach this recognised fraction, and exceed the input's by this gain.
_MIN_FLIPPED_FRACTION = 0.3
_MIN_FLIPPED_GAIN = 0.06


@dataclass(frozen=True)
class _Flip:
    """A reversal of the RAS `axes`, after a swap of the first two if `is_transposed`.

    `max_fraction` is the highest recognised fraction of a scan that has this flip.
    """

    symptom: str
    max_fraction: float
    axes: tuple[int, ...]
    is_transposed: bool = False

    def restore_image(self, image: Tensor) -> Tensor:
        return (image.transpose(0, 1) if self.is_transposed else image).flip(self.axes).contiguous()


_MIRRORED = _Flip("the liver is on the left", 0.76, (0,))
_FLIPS = (
    _MIRRORED,
    _Flip("it is upside down", 0.66, (2,)),
    *(_Flip("the spine is in front", 0.5, axes) for axes in ((1,), (0, 1), (1, 2), (0, 1, 2))),
    _Flip("it is upside down, with the liver on the left", 0.5, (0, 2)),
    *(_Flip("the spine is at the side", 0.55, axes, True) for axes in ((), (0,), (1,), (0, 1))),
)


def compute_recognised_fraction(statistics: OrganStatistics) -> float:
    """Return the fraction of the organs that are detected, weighted by volume and confidence."""
    weights = np.interp(statistics.confidences, _CONFIDENCE_RANGE, (0, 1))
    return float(np.mean(np.minimum(statistics.volumes_ml / _MIN_ORGAN_ML, 1) * weights))


class OrientationCheck:
    """Rejects an array that is flipped against its header.

    Training has no flip augmentation, so the network recognises most organs in the correct view.
    """

    def __call__(self, data: CheckInput) -> None:
        input_fraction = compute_recognised_fraction(data.statistics)
        best_fraction = max(input_fraction + _MIN_FLIPPED_GAIN, _MIN_FLIPPED_FRACTION)
        best_flip = None
        for flip in _FLIPS:
            if input_fraction < flip.max_fraction:
                statistics = data.predict_statistics(flip.restore_image(data.image))
                if (fraction := compute_recognised_fraction(statistics)) > best_fraction:
                    best_fraction = fraction
                    best_flip = flip
            if best_flip and best_fraction > _MIRRORED.max_fraction:
                break
        if best_flip is None:
            return
        message = (
            f"flipped against its header ({best_flip.symptom}), so left and right cannot be "
            "trusted; correct the header"
        )
        if best_flip is _MIRRORED:
            raise MirroredInputError(f"{message}, or pass --situs-inversus if the patient has it")
        raise InputRejectedError(message)


class OrganPresenceCheck:
    """Rejects a scan with too few detected organs.

    The limit is stricter if the locator has not found the abdomen. A 30 mm slab of the upper
    abdomen passes it; a pelvis or a head does not.
    """

    def __call__(self, data: CheckInput) -> None:
        statistics = data.statistics
        if data.located_mm < MIN_CONFIDENT_EXTENT_MM:
            is_confident = statistics.confidences >= data.min_confidence
            organ_count = np.sum(is_confident & (statistics.volumes_ml >= _MIN_ORGAN_ML))
            if organ_count < _MIN_ORGAN_COUNT:
                raise NoAbdomenError(
                    f"{organ_count} organs have a "
                    f"confidence of {data.min_confidence:g} or more ({_MIN_ORGAN_COUNT} required)"
                )
        elif (fraction := compute_recognised_fraction(statistics)) < _MIN_RECOGNISED_FRACTION:
            raise NoAbdomenError(
                f"the fraction of recognised organs is {fraction:.3f}, below the minimum of "
                f"{_MIN_RECOGNISED_FRACTION}; check the scan for severe artefacts"
            )
