import subprocess
import sys
from pathlib import Path

import numpy as np

from shared_ops.cli.main import main
from tests.helpers import load_json, save_nifti


def test_installed_command_segments_every_organ_of_the_phantom(tmp_path):
    command = [Path(sys.executable).with_name("shiftseg"), "demo"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert process.stderr == ""
    preview = Path(process.stdout.removeprefix("Preview: ").strip())
    assert (tmp_path / preview).is_file()
    structures = load_json(tmp_path / preview.with_name("report.json"))["structures"]
    assert [row["structure"] for row in structures if row["status"] == "absent"] == []


def test_demo_does_not_overwrite_a_user_file(tmp_path):
    path = save_nifti(tmp_path / "phantom.nii.gz", np.ones((3, 3, 3)))
    before = path.read_bytes()
    assert main(["demo", "-o", str(tmp_path)]) == 2
    assert path.read_bytes() == before
