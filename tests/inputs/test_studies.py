import json

import pytest

from shared_ops.datasets.cache import _compute_sampling_indices
from shared_ops.datasets.datalist import read_datalist
from shared_ops.inputs.studies import find_studies
from shared_ops.utils.errors import UsageError


def create_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


def list_studies(*inputs):
    return [
        (case["name"], *(case[phase].rsplit("/", 1)[1] for phase in ("noncontrast", "contrast")))
        for case in find_studies(inputs).cases
    ]


def test_a_directory_gives_a_study_or_a_failure(tmp_path):
    create_files(tmp_path / "a", "noncontrast.nii.gz", "contrast.nii.gz", "contrast_kidneys.nii.gz")
    create_files(
        tmp_path / "b", "Non-Contrast_5mm.nii", "contrast_portal.nii", "._contrast_portal.nii"
    )
    create_files(tmp_path / "c", "noncontrast.nii", "contrast_portal.nii", "contrast_arterial.nii")
    create_files(tmp_path, "d/contrast.nii", "e/scan.nii", "f/contrast.nrrd", "notes/readme.txt")
    assert list_studies(tmp_path, tmp_path / "a") == [
        ("a", "noncontrast.nii.gz", "contrast.nii.gz"),
        ("b", "Non-Contrast_5mm.nii", "contrast_portal.nii"),
    ]
    failures = find_studies([tmp_path]).failures
    assert list(failures) == ["c", "d", "e", "f"]
    assert "could each be the contrast scan" in failures["c"]
    assert "no noncontrast*" in failures["d"]


def test_equal_names_are_disambiguated(tmp_path):
    for site in "xy":
        create_files(tmp_path / site / "1", "noncontrast.nii", "contrast.nii")
    assert [name for name, *_ in list_studies(tmp_path / "x", tmp_path / "y")] == ["x_1", "y_1"]


@pytest.mark.parametrize(
    "text",
    [
        "é 1/noncontrast.nii,é 1/contrast.nii\n",
        "\ufeffContrast;Non-contrast;Note\r\né 1\\contrast.nii;é 1\\noncontrast.nii;x\r\n;;\r\n",
        'study, noncontrast, contrast,\n\né 1, "é 1/noncontrast.nii", é 1/contrast.nii ,\n',
        "é 1/noncontrast.nii\té 1/contrast.nii",
        "é 1\n",
        "My studies\ncontrast;noncontrast\né 1/contrast.nii;é 1/noncontrast.nii\n",
        "Study\né 1\n",
    ],
)
def test_list_dialects_give_the_same_study(tmp_path, text):
    create_files(tmp_path / "é 1", "noncontrast.nii", "contrast.nii")
    (tmp_path / "list.csv").write_bytes(text.encode())
    assert list_studies(tmp_path / "list.csv") == [("é 1", "noncontrast.nii", "contrast.nii")]


def test_an_invalid_row_fails_alone_and_a_binary_file_is_refused(tmp_path):
    (tmp_path / "list.csv").write_text("a.nii,\np/pre.nii,p/c.nii\nq/pre.nii,q/c.nii\na,b,c\n")
    studies = find_studies([tmp_path / "list.csv"])
    assert [case["name"] for case in studies.cases] == ["p_pre", "q_pre"]
    assert list(studies.failures) == ["a.nii, ", "a, b, c"]
    (tmp_path / "list.csv").write_bytes(b"a,\0b")
    with pytest.raises(UsageError, match=r"list\.csv: .*UTF-8"):
        find_studies([tmp_path / "list.csv"])


def test_symlinks_are_resolved(tmp_path):
    create_files(tmp_path / "a", "noncontrast.nii", "contrast.nii")
    (tmp_path / "b").mkdir()
    for name in ("noncontrast.nii", "contrast.nii"):
        (tmp_path / "b" / name).symlink_to(tmp_path / "a" / name)
    first, second = find_studies([tmp_path]).cases
    assert first | {"name": "b"} == second


def test_a_datalist_drops_the_label_of_a_study(tmp_path):
    study = {"noncontrast": "s/noncontrast.nii", "contrast": "s/c.nii", "label": "s/label.nii"}
    (tmp_path / "split.json").write_text(json.dumps({"training": [study]}))
    (case,) = read_datalist(str(tmp_path), None, "training")
    assert set(case) == {"name", "noncontrast", "contrast"}
    leak = {"training": [{"image": "s/c.nii", "label": "l.nii"}], "validation": [study]}
    (tmp_path / "split.json").write_text(json.dumps(leak))
    with pytest.raises(UsageError, match="in both training and validation"):
        read_datalist(str(tmp_path), None, "training")


def test_studies_get_their_fraction_of_patches():
    indices = _compute_sampling_indices(
        [{"image": ""}] * 7 + [{"noncontrast": "", "contrast": ""}] * 2, 0.4, 0.35
    ).tolist()
    assert (indices.count(7) / len(indices), indices.count(0) / len(indices)) == pytest.approx(
        (0.2, 0.6 / 7)
    )
