import numpy as np
import pytest

from shared_ops.adaptation.patient_split import remove_subject_overlap, split_by_patient
from shared_ops.images.geometry import make_ras_grid
from shared_ops.inputs.studies import find_studies
from shared_ops.phantom.dicom import write_series
from shared_ops.utils.errors import UsageError
from shared_ops.utils.types import PHASES


def write_nifti_studies(directory, names):
    for name in names:
        (directory / name).mkdir()
        for phase in PHASES:
            (directory / name / f"{phase}.nii").write_text(name + phase)
    return find_studies([directory]).cases


def write_dicom_studies(directory, patient_ids):
    grid = make_ras_grid((2, 2, 2), [1] * 3)
    for index, patient_id in enumerate(patient_ids):
        for phase in PHASES:
            path = directory / f"s{index}" / phase
            write_series(np.zeros(grid.shape), grid, path, PatientID=patient_id)
    return find_studies([directory]).cases


def split_names(cases, held_out_names=()):
    return [[case["name"] for case in side] for side in split_by_patient(cases, held_out_names)]


@pytest.mark.parametrize(
    "names",
    [
        ["sub-01_ses-a", "sub-01_ses-b", "sub-02_ses-a"],
        ["p1_visit1", "p1_visit2", "p2_visit1"],
        ["p1_study1", "p1_study2", "p2_study1"],
        ["p1_baseline", "p1_followup", "p2_baseline"],
    ],
)
def test_named_repeats_stay_on_one_side(tmp_path, names):
    assert split_names(write_nifti_studies(tmp_path, names)) == [names[2:], names[:2]]


def test_numbered_studies_are_different_patients_unless_a_scan_is_copied(tmp_path):
    cases = write_nifti_studies(tmp_path, ["study1", "study2", "study3"])
    assert split_names(cases) == [["study2", "study3"], ["study1"]]
    (tmp_path / "study3/contrast.nii").write_text("study1contrast")
    assert split_names(cases) == [["study2"], ["study1", "study3"]]


def test_holding_out_a_study_holds_out_its_dicom_patient(tmp_path):
    cases = write_dicom_studies(tmp_path, "ABA")
    assert split_names(cases, ["s2"]) == [["s1"], ["s0", "s2"]]


def test_one_patient_is_refused_unless_a_list_distinguishes_them(tmp_path):
    with pytest.raises(UsageError, match="all 2 studies are of one patient"):
        split_names(write_dicom_studies(tmp_path, "AA"))
    rows = [f"s{index},s{index}/noncontrast,s{index}/contrast,{index}" for index in range(2)]
    (tmp_path / "pairs.csv").write_text("\n".join(["study,noncontrast,contrast,patient", *rows]))
    assert split_names(find_studies([tmp_path / "pairs.csv"]).cases) == [["s1"], ["s0"]]


def test_a_scan_instead_of_a_study_is_explained(tmp_path):
    (tmp_path / "ct.nii.gz").touch()
    with pytest.raises(UsageError, match=r"ct\.nii\.gz: is one scan.*noncontrast\.nii\.gz"):
        find_studies([tmp_path / "ct.nii.gz"])


def test_no_hippocampus_subject_is_both_trained_and_evaluated_on():
    def split_subjects(site_subjects, source_subjects):
        crops = [{"subject": s, "image": f"new/{s}", "domain": "new"} for s in site_subjects]
        source_cases = [{"subject": s, "image": f"source/{s}"} for s in source_subjects]
        sides = remove_subject_overlap(crops, source_cases)
        return ["".join(entry["subject"] for entry in side) for side in sides]

    assert split_subjects("ab", "bc") == ["a", "bc"]
    assert split_subjects("b", "bc") == ["b", "c"]
    with pytest.raises(UsageError, match="none remains"):
        split_subjects("b", "b")
