from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pytest

from shared_ops.images.geometry import Grid, make_ras_grid
from shared_ops.inputs.scans import find_scans
from shared_ops.inputs.series_selection import PhaseMeasurement, SeriesSelector
from shared_ops.inputs.studies import find_studies
from shared_ops.phantom.dicom import write_series
from shared_ops.utils.errors import UsageError

STUDY = {"StudyInstanceUID": "1.2.3"}


class FakeEstimator:
    """Returns the aorta's HU from a mapping by series number, or 40 HU without one."""

    has_aorta_label = True

    def __init__(self, aorta_hu=None):
        self.aorta_hu = aorta_hu

    def measure_scan(self, source):
        aorta_hu = 40 if self.aorta_hu is None else self.aorta_hu[source.metadata.number]
        return PhaseMeasurement(aorta_hu, organ_ml=1)


def write_test_series(directory, number, slices=20, step=3, coronal=False, **tags):
    grid = make_ras_grid((6, 6, slices), (1, 1, step))
    grid = Grid(grid.shape, grid.affine[[0, 2, 1, 3]]) if coronal else grid
    write_series(
        np.zeros(grid.shape, np.int16), grid, directory, SeriesNumber=number, **STUDY | tags
    )


def get_result_names(inputs, output_directory):
    return [item.get("name") for item in find_scans(inputs, output_directory)]


def test_one_original_axial_series_is_selected_and_the_others_have_a_reason(tmp_path):
    write_test_series(tmp_path, 1, ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    write_test_series(tmp_path, 2, slices=3)
    write_test_series(tmp_path, 3, ConvolutionKernel="B70f")
    write_test_series(tmp_path, 4, slices=60, step=1)
    write_test_series(tmp_path, 5, slices=8)
    write_test_series(tmp_path, 6, ConvolutionKernel="B30f")
    write_test_series(tmp_path, 7, slices=30, coronal=True)
    write_test_series(tmp_path, 8, slices=30, ImageType=["DERIVED", "SECONDARY"])
    write_test_series(tmp_path, 9, Modality="PT")
    selections = {item.source.metadata.number: item for item in SeriesSelector("CT")(tmp_path)}
    assert [number for number in selections if selections[number].used] == [6]
    assert list(selections)[:4] == [6, 4, 3, 8]
    causes = {1: "localizer", 2: "too few slices", 7: "not axial", 8: "derived", 9: "PT"}
    assert all(cause in selections[number].reason for number, cause in causes.items())


def test_a_study_without_an_eligible_series_is_rejected_once(tmp_path):
    write_test_series(tmp_path / "mri", 1, Modality="MR")
    write_test_series(tmp_path / "mri", 2, Modality="MR")
    write_test_series(tmp_path / "ct", 1, StudyInstanceUID="1.2.4")
    refused, used = find_scans(tmp_path, tmp_path / "out", SeriesSelector("CT"))
    assert "series 2: its modality is MR" in refused["refused"]
    assert used["name"] == "ct"


def test_patients_with_the_same_study_uid_are_separate(tmp_path):
    for number in (1, 2):
        write_test_series(tmp_path / "flat", number, PatientID=f"p{number}")
    assert len(set(get_result_names(tmp_path, tmp_path / "out")) - {None}) == 2


def test_studies_are_paired_by_aortic_attenuation_and_prefer_the_portal_phase(tmp_path):
    aorta = {1: 350, 2: 40, 3: 150, 4: 150}
    for number in (1, 2, 3):
        write_test_series(tmp_path / "a" / f"s{number}", number)
    write_test_series(tmp_path / "b", 4, StudyInstanceUID="1.2.4")
    studies = find_studies([tmp_path], FakeEstimator(aorta))
    (case,) = studies.cases
    assert [Path(case[key]).name for key in ("name", "noncontrast", "contrast")] == [
        "a",
        "s2",
        "s3",
    ]
    assert studies.failures == {str(tmp_path / "b"): "not noncontrast (aorta 150 HU)"}


def test_dicom_directories_named_by_phase_are_a_study(tmp_path):
    write_test_series(tmp_path / "a" / "Non-contrast", 1)
    write_test_series(tmp_path / "a" / "contrast", 2, StudyInstanceUID="1.2.4")
    for estimator in (None, FakeEstimator()):
        studies = find_studies([tmp_path], estimator)
        assert [case["name"] for case in studies.cases] == ["a"]
        assert not studies.failures


def test_each_scan_gets_a_unique_name(tmp_path):
    files = ["my scans/1.2.3.nii.gz", "my scans/1.2.4.NII.GZ", "é.nrrd", "a/image.nii.gz"]
    files += [
        "b/image.nii.gz",
        "c/x.nii",
        "c/x.nii.gz",
        "c/index.html.nii",
        "c/" + "n" * 250 + ".nii",
    ]
    for file in files:
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (tmp_path / file).touch()
    result_names = get_result_names([tmp_path / file for file in files], tmp_path / "out")
    assert result_names[:5] == ["1.2.3", "1.2.4", "é", "a_image", "b_image"]
    assert len(set(result_names)) == len(files)
    assert result_names[7] == "c_index.html"
    assert len(result_names[8]) < 100


@pytest.mark.parametrize(
    "text",
    [
        "é 1/a.nii\nb.nii\n",
        "\ufeffID;Path\r\n1;é 1\\a.nii\r\n;\r\n\r\n2; b.nii \r\n",
        'My cohort\nUse,PATH,note\nYes,"é 1/a.nii",x\nno,item.nii,\nTRUE,./b.nii\n',
        "7\té 1/a.nii\n8\tb.nii",
    ],
)
def test_csv_dialects_give_the_same_paths(tmp_path, text):
    (tmp_path / "list.csv").write_bytes(text.encode())
    listed = [item["image"] for item in find_scans(tmp_path / "list.csv", tmp_path)]
    assert listed == [tmp_path / "é 1" / "a.nii", tmp_path / "b.nii"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("path\nC:\\scans\\a.nii\n", "Windows drive"),
        ("a.nii,b.nii\n", "several columns"),
        ("use,path\nmaybe,a.nii\n", "yes or no"),
        ("id,path\n1,\n", "has no path"),
        ("path\n", "lists no scan"),
    ],
)
def test_an_ambiguous_list_is_rejected_with_the_cause(tmp_path, text, cause):
    (tmp_path / "list.csv").write_text(text)
    with pytest.raises(UsageError, match=f"list.csv: .*{cause}"):
        find_scans(tmp_path / "list.csv", tmp_path)


def get_rejection_text(inputs, **options):
    selections = SeriesSelector("CT", **options)(inputs)
    assert not any(selection.used for selection in selections)
    return " ".join(
        f"{Path(item.source).name}: {item.reason}" for item in selections if item.refused
    )


@pytest.mark.parametrize(
    "options", [{}, {"phase": "noncontrast", "phase_estimator": FakeEstimator()}]
)
def test_the_next_series_replaces_a_faulty_one(tmp_path, options):
    write_test_series(tmp_path / "best", 2)
    write_test_series(tmp_path / "short", 3, slices=12)
    files = sorted((tmp_path / "best").iterdir())
    for file in files[3:]:
        file.write_bytes(b"")
    used, _ = SeriesSelector("CT", **options)(tmp_path)
    assert used.used
    assert used.source.metadata.number == 3
    assert f"{files[3].name}: truncated" in used.rejected[0][1]
    assert f"{files[3].name}: truncated" in get_rejection_text(tmp_path / "best", **options)


def select_series_numbers(directory, modality, **options):
    """Return the numbers of the chosen series and of its alternatives."""
    (selection,) = (item for item in SeriesSelector(modality, **options)(directory) if item.used)
    return [series.metadata.number for series in (selection.source, *selection.alternatives)]


def make_mr_tags(text, *image_type, **tags):
    image_type = list(image_type or ("ORIGINAL", "PRIMARY", "M"))
    return {"Modality": "MR", "SeriesDescription": text, "ImageType": image_type} | tags


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (make_mr_tags("T1", "ORIGINAL", "PRIMARY", "P"), make_mr_tags("T1"), [2]),
        (make_mr_tags("T1", ContrastBolusAgent="Gadovist"), make_mr_tags("T1"), [2, 1]),
        (make_mr_tags("T1+C"), make_mr_tags("T1"), [2, 1]),
        (make_mr_tags("t1_mprage_postGd"), make_mr_tags("t1_mprage"), [2, 1]),
        (
            make_mr_tags("T1", ContrastBolusAgent="Gd"),
            make_mr_tags("T1 pre", ContrastBolusAgent="Gd"),
            [2, 1],
        ),
        (make_mr_tags("t1_mp2rage_INV2"), make_mr_tags("t1_mp2rage", "DERIVED", "M", "UNI"), [2]),
        (make_mr_tags("T2 FLAIR"), make_mr_tags("T1", "DERIVED", "SECONDARY"), [2]),
        (make_mr_tags("", EchoTime=90), make_mr_tags("", EchoTime=3), [2]),
    ],
)
def test_the_t1_magnitude_image_without_contrast_is_chosen(tmp_path, first, second, expected):
    write_test_series(tmp_path, 1, slices=6, **first)
    write_test_series(tmp_path, 2, slices=6, **second)
    assert select_series_numbers(tmp_path, "MR") == expected


@pytest.mark.parametrize(("description", "expected"), [("Monitoring", [2]), ("", [2, 1])])
def test_a_derived_axial_series_outranks_bolus_tracking(tmp_path, description, expected):
    write_test_series(tmp_path, 1, slices=8, step=5, SeriesDescription=description)
    write_test_series(tmp_path, 2, ImageType=["DERIVED", "PRIMARY", "AXIAL"])
    assert select_series_numbers(tmp_path, "CT") == expected


def test_the_default_phase_is_noncontrast_then_portal(tmp_path):
    aorta_hu = {1: 350, 2: 150, 3: 40}
    for number in aorta_hu:
        write_test_series(tmp_path, number, slices=30 - 4 * number)
    numbers = select_series_numbers(tmp_path, "CT", phase_estimator=FakeEstimator(aorta_hu))
    assert numbers == [3, 2, 1]


def test_a_single_series_is_not_measured(tmp_path):
    write_test_series(tmp_path, 1)
    write_test_series(tmp_path, 2, coronal=True)
    # Any measurement would raise a KeyError.
    assert select_series_numbers(tmp_path, "CT", phase_estimator=FakeEstimator({})) == [1, 2]


@pytest.mark.parametrize("studies", [["ST0"], ["ST0", "ST1"], ["ST0", "ST2"]])
def test_a_series_name_is_independent_of_the_other_inputs(tmp_path, studies):
    export = tmp_path / "export"
    write_test_series(export / "ST0" / "SE1", 1, slices=6)
    write_test_series(export / "ST1" / "SE1", 1, slices=6, StudyInstanceUID="1.2.4", Modality="MR")
    write_test_series(export / "ST2" / "SE2", 2, slices=6, StudyInstanceUID="1.2.5")
    (tmp_path / "unrelated" / "notes" / "SE2").mkdir(parents=True)
    scans = find_scans([export / name for name in studies], tmp_path / "out", SeriesSelector("CT"))
    expected = {"ST0": "ST0_SE1", "ST1": "ST1_SE1", "ST2": "SE2"}
    assert {scan["name"] for scan in scans} == {expected[name] for name in studies}


def test_each_unreadable_candidate_file_is_reported(tmp_path):
    for name in ("lost/IM1", "lost/IM2", "other/f3a.dcm", "study.tar.gz", "LOCKFILE", "log1.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    with ZipFile(tmp_path / "mixed.zip", "w") as archive:
        archive.writestr("ct.nii.gz", "voxels")
    message = get_rejection_text(tmp_path)
    assert all(
        name in message for name in ("IM1", "1 more", "f3a.dcm", "study.tar.gz", "ct.nii.gz")
    )
    assert "LOCKFILE" not in message
    assert "log1" not in message
    assert len(find_studies([tmp_path], FakeEstimator()).failures) == 4


def test_a_study_spans_zip_files_and_a_split_series_is_rejected(tmp_path):
    def write_zip(name, files):
        with ZipFile(tmp_path / f"{name}.zip", "w") as archive:
            for file in files:
                archive.write(file, file.name)

    for number in (1, 2):
        write_test_series(
            tmp_path / f".{number}",
            number,
            slices=10 * number,
            PatientID="7",
            PatientName="aA"[number - 1],
        )
        write_zip(number, (tmp_path / f".{number}").iterdir())
    assert get_result_names(tmp_path, tmp_path / "out") == ["2"]
    files = sorted((tmp_path / ".2").iterdir())
    write_zip(2, files[:14])
    write_zip(3, files[14:])
    (tmp_path / "1.zip").unlink()
    assert "only part of its series" in get_rejection_text(tmp_path)


def test_a_description_keeps_only_words_of_the_protocol(tmp_path):
    text = "Abd portal 3.0mm Li POST MUELLER 12.04.1950 998877"
    write_test_series(tmp_path, 1, SeriesDescription=text, PatientName="Li^Post")
    assert SeriesSelector()(tmp_path)[0].source.metadata.description == "Abd portal 3.0mm"
