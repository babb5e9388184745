import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from shared_ops.datasets.cache import CachedCaseDataset
from shared_ops.datasets.datalist import find_pairs, read_datalist
from shared_ops.inputs.scans import find_scans
from shared_ops.phantom.dicom import write_series
from shared_ops.transforms import ReadScand, ToTrainingCased
from shared_ops.utils.errors import UsageError


def make_cases(*names):
    return [{"image": f"./images/{name}.nii", "label": f"labels\\{name}.nii"} for name in names]


def test_a_decathlon_list_holds_out_every_fifth_case(tmp_path):
    lists = {"training": make_cases(*"abcdefg"), "test": ["./imagesTs/z.nii"]}
    (tmp_path / "dataset.json").write_text(json.dumps(lists), encoding="utf-8-sig")
    training, validation = (read_datalist(tmp_path, None, s) for s in ("training", "validation"))
    assert [Path(case["image"]).stem for case in training] == list("bcdeg")
    assert [case["label"] for case in validation] == [f"{tmp_path}/labels/{n}.nii" for n in "af"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "not valid JSON"),
        ("[]", "expected an object"),
        (json.dumps({"training": 3}), "must be a list"),
        (json.dumps({"training": [{"image": "a.nii"}]}), 'needs an "image" and a "label"'),
        (json.dumps({"training": make_cases("a"), "validation": make_cases("a")}), "in both"),
    ],
)
def test_a_bad_datalist_is_named(tmp_path, content, message):
    (tmp_path / "split.json").write_text(content)
    with pytest.raises(UsageError, match=f"split.json: .*{message}"):
        read_datalist(tmp_path, None, "training")


def test_a_directory_without_pairs_is_refused(tmp_path):
    with pytest.raises(UsageError, match="no subdirectory"):
        find_pairs(tmp_path)


def test_the_cache_is_reused_invalidated_and_streamed(dataset, tmp_path):
    data = read_datalist(shutil.copytree(dataset, tmp_path / "data"), None, "training")
    prepared = []

    def transform(case):
        prepared.append(case)
        return ToTrainingCased((-100, 200), (3, 3, 3))(ReadScand("CT", range(13))(case))

    def build_cache(settings, device_gb=None):
        return CachedCaseDataset(data, transform, settings, tmp_path / "cache", "cpu", device_gb)

    assert list(build_cache("a").resident) == [0, 1]
    streamed = build_cache("a", device_gb=0.0003)
    assert (len(prepared), list(streamed.resident)) == (2, [0])
    assert streamed[1]["image"].equal(build_cache("a")[1]["image"])
    os.utime(data[0]["label"], (0, 0))
    build_cache("a")
    assert len(prepared) == 3
    build_cache("b")
    assert len(prepared) == 5


def test_names_are_lengthened_only_where_they_collide(tmp_path):
    expected = {
        "a/image.nii.gz": "a_image",
        "b/IMAGE.NII": "b_IMAGE",
        "my scans/1.2.3.nii.gz": "1.2.3",
        "my scans/é#1.nii": "é#1",
    }
    for name in [*expected, "a/._image.nii.gz", "a/notes.txt", "c/x.nii", "c/x.nii.gz"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    scans = find_scans([tmp_path, tmp_path / "a"], tmp_path / "out")
    names = {str(scan["image"].relative_to(tmp_path)): scan["name"] for scan in scans}
    assert names.pop("c/x.nii") != names.pop("c/x.nii.gz")
    assert names == expected


def test_a_datalist_that_has_other_label_ids_is_refused(tmp_path):
    lists = {"labels": {"0": "background", "1": "Liver"}, "training": make_cases("a", "b")}
    (tmp_path / "dataset.json").write_text(json.dumps(lists))
    assert read_datalist(tmp_path, None, "training", ["liver"])
    with pytest.raises(UsageError, match="liver has id 1, but 2 in the bundle"):
        read_datalist(tmp_path, None, "training", ["spleen", "liver"])


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"image": "sub-01/ses-1/ct.nii"}, {"image": "sub-01/ses-2/ct.nii"}),
        ({"image": "a.nii", "subject": 7}, {"image": "b.nii", "subject": "7"}),
        ({"image": "original.nii"}, {"image": "copy.nii"}),
        ({"image": "dicom1"}, {"image": "dicom2"}),
    ],
)
def test_one_subject_on_both_sides_is_named(small, tmp_path, first, second):
    for name in ("original.nii", "copy.nii"):
        (tmp_path / name).write_text("voxels")
    for name in ("dicom1", "dicom2"):
        write_series(
            small.array[..., :2],
            small.grid.crop(np.s_[0:40, 0:48, 0:2]),
            tmp_path / name,
            PatientID="7",
        )
    lists = {"training": [first | {"label": "l.nii"}], "validation": [second | {"label": "m.nii"}]}
    (tmp_path / "split.json").write_text(json.dumps(lists))
    with pytest.raises(UsageError, match=f"{second['image']} is in both training and validation"):
        read_datalist(tmp_path, None, "training")
