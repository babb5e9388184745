import nibabel as nib
import pytest

from tests.helpers import HEAD_FIRST, REAL_DATA, load_json


@pytest.fixture
def work_directory(small, tmp_path):
    """A directory outside the checkout, with a CT that is not in RAS order."""
    nib.save(nib.load(small.path).as_reoriented(HEAD_FIRST), tmp_path / "ct.nii.gz")
    return tmp_path


@pytest.fixture
def t1_path(work_directory):
    """A real crop, since the shipped model correctly rejects a generated one."""
    if not REAL_DATA.is_dir():
        pytest.skip("real data is not at ../shared/data")
    case = load_json(REAL_DATA / "hippocampus" / "split.json")["validation"][0]
    for key, name in (("image", "t1.nii.gz"), ("label", "t1_labels.nii.gz")):
        reoriented = nib.load(REAL_DATA / "hippocampus" / case[key]).as_reoriented(HEAD_FIRST)
        nib.save(reoriented, work_directory / name)
    return work_directory / "t1.nii.gz"
