import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shared_ops.datasets.datalist import read_datalist
from shared_ops.datasets.domains import DomainCohorts, list_cohort
from shared_ops.datasets.splitting import select_held_out_subjects
from shared_ops.inputs.subjects import parse_subject_id
from shared_ops.utils.errors import UsageError


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        ("p1_left.nii.gz", "p1_Right.nii", True),
        ("p01L.nii", "p01R.nii", True),
        ("OAS1_0001_MR1/t1.nii", "OAS1_0001_MR2/t1_run2.nii", True),
        ("sub-study-01.nii", "sub-study-02.nii", False),
        ("p1/lh.nii", "p1/rh.nii", True),
        ("left/p1.nii", "right/p1.nii", True),
        ("sub-01/ses-1/anat/sub-01_ses-1_T1w.nii", "sub-01_ses-2_T1w.nii", True),
        ("imagesTr/hippocampus_003.nii.gz", "hippocampus_004.nii.gz", True),
        ("hippocampus_004.nii.gz", "hippocampus_005.nii.gz", False),
        ("p1/t1.nii", "p2/t1.nii", False),
        ("paul.nii", "pau.nii", False),
    ],
)
def test_subjects_are_parsed_from_paths(first, second, same):
    assert (parse_subject_id(Path(first)) == parse_subject_id(Path(second))) == same


@given(st.integers(2, 30), st.integers(2, 30))
def test_half_of_each_domain_is_held_out(a, b):
    members = [(f"a{n}", "a") for n in range(a)] + [(f"b{n}", "b") for n in range(b)]
    subjects, domains = zip(*members * 2, strict=True)
    held_out = select_held_out_subjects(subjects, 2, offset=1, seed=0, domains=domains)
    assert [sum(s.startswith(name) for s in held_out) for name in "ab"] == [a // 2, b // 2]


def test_directories_are_domains_and_a_subject_stays_on_one_side(tmp_path):
    for site in ("ge", "philips", "siemens"):
        (tmp_path / site).mkdir()
        for name in (f"p{n}_{side}.nii" for n in range(4) for side in ("left", "right")):
            (tmp_path / site / name).touch()
    cohorts = DomainCohorts(tmp_path, None, "philips", ["contrast"], 2)
    assert cohorts.names == ["philips", "ge", "siemens"]
    training, validation = (cohorts.get_cases(name) for name in ("training", "validation"))
    assert len(training) == len(validation) == 12
    assert {c["subject"] for c in training}.isdisjoint(c["subject"] for c in validation)


def test_one_domain_gets_its_distorted_sets_and_no_labels(crops):
    cohorts = DomainCohorts(crops, None, None, ["contrast", "elastic"], 2)
    assert cohorts.names == ["original", "contrast", "elastic"]
    cases = cohorts.get_cases("training")
    assert [(c["identity"], c["domain"]) for c in cases[:4]] == [(0, 0), (0, 1), (0, 2), (1, 0)]
    assert not any("label" in case for case in cases)
    assert [path.name for path in list_cohort(crops)] == [f"s{n}.nii" for n in range(6)]


@pytest.mark.parametrize(
    ("lists", "distortions", "message"),
    [
        ({"training": ["p_left.nii"], "validation": ["p_right.nii"]}, ["c"], "in both training"),
        ({"training": ["p.nii"], "validation": ["q.nii"]}, [], "holds one domain"),
        ({"training": [{"label": "p.nii"}]}, ["c"], 'needs an "image"'),
    ],
)
def test_unusable_lists_are_refused(tmp_path, lists, distortions, message):
    (tmp_path / "split.json").write_text(json.dumps(lists))
    with pytest.raises(UsageError, match=message):
        DomainCohorts(tmp_path, None, None, distortions, 2).get_cases("validation")


def test_a_cohorts_test_scans_are_never_listed(tmp_path):
    lists = {"adaptation": [{"image": "a.nii"}], "test": [{"image": "b.nii"}]}
    (tmp_path / "split.json").write_text(json.dumps(lists))
    assert [path.name for path in list_cohort(tmp_path)] == ["a.nii"]
    (tmp_path / "split.json").write_text(json.dumps({"test": lists["test"]}))
    with pytest.raises(UsageError, match='has no "adaptation" or "training" list'):
        list_cohort(tmp_path)


def test_a_datalist_without_validation_is_split_by_subject(tmp_path):
    cases = [{"image": f"hippocampus_{n:03}.nii", "label": f"{n}.nii"} for n in range(1, 13)]
    (tmp_path / "dataset.json").write_text(json.dumps({"training": cases}))
    held_out = read_datalist(tmp_path, None, "validation")
    assert [Path(case["label"]).stem for case in held_out] == ["1", "2", "11", "12"]
