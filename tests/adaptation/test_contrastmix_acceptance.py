import numpy as np
import pytest
import torch

from shared_ops.adaptation.contrastmix_acceptance import StudyScores, check_phase_agreement
from shared_ops.images.geometry import make_ras_grid
from shared_ops.metrics.agreement import TeacherReference
from shared_ops.registration import Deformation
from shared_ops.registration.aligned import AlignedStudy


def test_phase_agreement_matches_a_manual_calculation(tmp_path):
    """The contrast scan covers the first six of ten voxels of 1 ml, one voxel further on."""
    grid = make_ras_grid((10, 1, 1), [10] * 3)
    contrast_grid = make_ras_grid((7, 1, 1), [10] * 3)
    deformation = Deformation(np.eye(4), torch.tensor([10.0, 0, 0]).view(3, 1, 1, 1), contrast_grid)
    teacher_labels = np.uint8([0, 1, 1, 1, 2, 0, 3]).reshape(7, 1, 1)
    AlignedStudy(deformation, teacher_labels, contrast_grid, np.ones((1, 1, 1)), grid, {}, 0).save(
        tmp_path / "s.npz"
    )
    labels = np.uint8([1, 1, 0, 0, 4, 3, 3, 3, 1, 0]).reshape(10, 1, 1)
    reference = TeacherReference(AlignedStudy.load(tmp_path / "s.npz"), grid, 4, "cpu")
    assert reference.compute_phase_agreement(labels).tolist() == pytest.approx(
        [0.8, 0, 1, np.nan], nan_ok=True
    )
    assert reference.compute_contrast_dice(labels, grid).tolist() == pytest.approx(
        [0.4, 0, 2 / 3, 0]
    )


def check_scores(before, after, contrast, study_count=1, ml=(900, 90)):
    study = StudyScores(*map(np.array, (before, after, contrast, ml)))
    studies = {f"s{index}": study for index in range(study_count)}
    return check_phase_agreement(studies, ["liver", "spleen"], [[name] for name in studies])


def test_a_gain_is_verified_from_five_studies():
    few, enough = (check_scores([0.6, np.nan], [0.8, np.nan], [1, 1], count) for count in (4, 5))
    assert (few.metrics["before"], few.metrics["after"], few.rejection_reasons) == (0.6, 0.8, [])
    assert not few.is_verified
    assert "not verified" in few.format_lines()[-1]
    assert enough.is_verified
    assert "adapted weights" in enough.format_lines()[-1]


@pytest.mark.parametrize(
    ("before", "after", "contrast", "reason"),
    [
        ([0.8, 0.8], [0.8, 0.8], [1, 1], "did not improve"),
        ([0.1, 0.4], [0.9, 0.0], [1, 1], "In s0, the spleen is no longer detected"),
        ([0.5, np.nan], [0.9, np.nan], [1, 0], "In s0, the spleen is no longer detected"),
        ([0.5, 0.5], [0.9, 0.9], [0.9, 0.8], "drifted"),
    ],
)
def test_a_violated_criterion_rejects_the_weights(before, after, contrast, reason):
    result = check_scores(before, after, contrast, study_count=5)
    assert reason in result.rejection_reasons[0]
    assert not result.is_verified
    assert result.format_lines()[-1] == "The bundle keeps the starting weights."


def test_a_lost_organ_below_the_minimum_volume_is_accepted():
    assert check_scores([0.1, 0.4], [0.9, 0.0], [1, 1], ml=[900, 1]).is_accepted


def test_a_gain_of_few_patients_or_without_significance_is_not_verified():
    def check_gains(gains, patients=tuple("abcde")):
        studies = {
            name: StudyScores(*(np.array([value]) for value in (0.7, 0.7 + gain, 1, 900)))
            for name, gain in zip("abcde", gains, strict=True)
        }
        return check_phase_agreement(studies, ["liver"], patients)

    repeated = check_gains([0.1] * 5, [["a", "b", "c"], ["d", "e"]])
    assert not repeated.is_verified
    assert repeated.format_lines()[-1].endswith("5 held-out patients, not 2.")
    mixed = check_gains([0.1, -0.01, -0.02, 0.01, -0.03])
    assert not mixed.is_verified
    assert "not significant" in mixed.format_lines()[-1]
