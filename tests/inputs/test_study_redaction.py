import numpy as np

from shared_ops.images.geometry import make_ras_grid
from shared_ops.inputs.dry_run import write_pair_plan
from shared_ops.inputs.studies import find_studies
from shared_ops.inputs.study_redaction import find_study_replacements
from shared_ops.io.pseudonyms import redact_strings
from shared_ops.phantom.dicom import write_series
from shared_ops.utils.types import PHASES


def test_study_names_and_paths_lose_the_patients_name(tmp_path):
    grid = make_ras_grid((2, 2, 2), [1] * 3)
    inputs = [tmp_path / "DOE_JANE", tmp_path / "ROE_RICHARD"]
    for directory in inputs:
        for phase in PHASES:
            tags = {"PatientName": directory.name.replace("_", "^")}
            write_series(np.zeros(grid.shape), grid, directory / "2020" / phase, **tags)
    studies = find_studies(inputs)
    assert [case["name"] for case in studies.cases] == ["DOE_JANE_2020", "ROE_RICHARD_2020"]
    stored = redact_strings(studies.cases, find_study_replacements(inputs, studies))
    assert "JANE" not in str(stored)
    assert "RICHARD" not in str(stored)
    assert len({case["name"] for case in stored}) == 2


def test_the_pair_plan_has_pseudonyms_and_works_as_an_input(tmp_path):
    grid = make_ras_grid((2, 2, 2), [1] * 3)
    export = tmp_path / "export"
    for phase in PHASES:
        directory = export / "DOE_JANE" / phase
        write_series(np.zeros(grid.shape), grid, directory, PatientName="DOE^JANE")
    studies = find_studies([export])
    plan = write_pair_plan(studies, [export], tmp_path / "first")
    assert "JANE" not in plan.read_text()
    listed = find_studies([plan])
    for phase in PHASES:
        assert listed.cases[0][phase] == studies.cases[0][phase]
    assert write_pair_plan(listed, [plan], tmp_path / "second").read_text() == plan.read_text()


def test_the_pair_plan_keeps_the_patient_column(tmp_path):
    path = tmp_path / "list.csv"
    path.write_text("noncontrast,contrast,patient\na.nii,b.nii,p1\n")
    plan = write_pair_plan(find_studies([path]), [path], tmp_path / "out")
    assert find_studies([plan]).cases[0]["patient"] == "p1"


def test_the_pair_plan_lists_a_missing_scan(tmp_path):
    path = tmp_path / "list.csv"
    path.write_text("noncontrast,contrast\nmissing/noncontrast,missing/contrast\n")
    plan = write_pair_plan(find_studies([path]), [path], tmp_path / "out")
    assert [case["name"] for case in find_studies([plan]).cases] == ["missing"]
