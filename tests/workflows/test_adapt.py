import shutil

import nibabel as nib
import numpy as np
import pytest

from shared_ops.adaptation import contrastmix_evaluation, pair_registration
from shared_ops.adaptation.acceptance import AcceptanceResult
from shared_ops.adaptation.pair_registration import PairRegistrar
from shared_ops.bundling import Bundle
from shared_ops.bundling.shipped import ABDOMEN, COARSE
from shared_ops.bundling.weights import read_tensors
from shared_ops.cli.main import main
from shared_ops.engines import PatchTrainer
from shared_ops.training import runner
from shared_ops.utils.errors import UsageError
from shared_ops.workflows.adapt import adapt_abdomen
from shared_ops.workflows.segment import segment
from tests.helpers import load_json, save_nifti


def read_stage_hashes(bundle):
    stages = Bundle(bundle).get_stages("body_part", "coarse", "refiner")
    return {name: stage.provenance["sha256"] for name, stage in stages.items()}


def forbid_call(monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, lambda *_: pytest.fail(f"{name} ran again"))


@pytest.fixture(scope="module")
def adapted(studies, tmp_path_factory):
    """The arguments and output directory of an interrupted run with one unreadable study."""
    directory = tmp_path_factory.mktemp("adapted")
    (directory / "more" / "broken").mkdir(parents=True)
    for phase in ("contrast", "noncontrast"):
        (directory / "more" / "broken" / f"{phase}.nii").write_text("no scan")
    inputs = [str(studies), str(directory / "more")]
    arguments = ["adapt", "abdomen", *inputs, "-o", str(directory / "out"), "--steps", "2"]
    iteration = PatchTrainer._iteration
    steps = []

    def interrupt_once(self, engine, batch):
        steps.append(self.state.iteration)
        if len(steps) == 2:
            raise KeyboardInterrupt
        return iteration(self, engine, batch)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runner, "_STEPS_PER_CHECKPOINT", 1)
        patch.setattr(PatchTrainer, "_iteration", interrupt_once)
        with pytest.raises(KeyboardInterrupt):
            main(arguments)
        forbid_call(patch, pair_registration, "register_volumes")
        assert main(arguments) == 1
    assert steps == [1, 2, 2, 1, 2]
    return arguments, directory / "out"


def test_a_stage_records_no_setting_that_a_released_checkpoint_lacks(adapted):
    """A further setting would prevent resuming from such a checkpoint."""
    paths = list(adapted[1].glob("work/*/*/checkpoint.pt"))
    configs = [read_tensors(path)["recipe"] for path in paths]
    assert len(configs) == 2
    assert not any("validate#dataset" in config for config in configs)


def test_the_report_lists_each_study(adapted):
    _, output_directory = adapted
    report = load_json(output_directory / "report.json")
    page = (output_directory / "report.html").read_text()
    assert sorted(report["registered"]) == ["a <b>", "b", "c"]
    assert not report["verified"]
    assert list(report["left_out"]) == ["a <b>"]
    assert list(report["failures"]) == ["broken"]
    assert report["left_out"]["a <b>"]["before"]["liver"] > 0.85
    assert "a &lt;b&gt;" in page
    assert "a <b>" not in page
    assert "data:image/jpeg" in page
    (training_list,) = (
        path.read_text() for path in output_directory.glob("work/*/refiner/split.json")
    )
    assert "/b/" in training_list
    assert "a <b>" not in training_list


def test_a_completed_run_is_reused_and_accepted_weights_are_written(
    adapted, studies, monkeypatch, tmp_path
):
    arguments, output_directory = adapted
    forbid_call(monkeypatch, PatchTrainer, "run")
    acceptance = AcceptanceResult([], [], None, {"before": 0.5, "after": 0.6, "contrast": 1})
    monkeypatch.setattr(contrastmix_evaluation, "check_phase_agreement", lambda *_: acceptance)
    main(arguments)
    assert dict(
        read_stage_hashes(output_directory).items() & read_stage_hashes(ABDOMEN).items()
    ).keys() == {"body_part"}
    assert load_json(output_directory / "report.json")["weights"] == "adapted"
    assert segment(studies / "b" / "noncontrast.nii", tmp_path, output_directory / "bundle").results
    texts = "".join(path.read_text() for path in (output_directory / "bundle").rglob("*.[jm]*"))
    assert str(studies.parent) not in texts


def test_invalid_pairs_are_reported_by_name(studies, dataset, tmp_path):
    noncontrast, contrast = (str(studies / "b" / f"{p}.nii") for p in ("noncontrast", "contrast"))
    image = nib.load(noncontrast)
    mirrored = save_nifti(tmp_path / "other.nii", np.asarray(image.dataobj)[::-1], image.affine)
    cases = [
        {"name": "swapped", "noncontrast": contrast, "contrast": noncontrast},
        {"name": "other", "noncontrast": str(mirrored), "contrast": contrast},
        {"name": "twice", "noncontrast": contrast, "contrast": contrast},
        {"name": "missing", "noncontrast": str(tmp_path / "none.nii"), "contrast": contrast},
    ]
    registrar = PairRegistrar(Bundle(ABDOMEN, device="cpu"), tmp_path, "cpu")
    assert registrar(cases) == []
    swapped, other, twice, missing = registrar.failures.values()
    assert "the same scan" in twice
    assert "swapped?" in swapped
    assert str(mirrored) in other
    assert "no such file" in missing


def test_invalid_arguments_raise_before_any_write(studies, tmp_path):
    (tmp_path / "existing" / "bundle").mkdir(parents=True)
    initial_bundle = shutil.copytree(ABDOMEN, tmp_path / "earlier" / "bundle")
    invalid_arguments = {
        "usable studies: 1": {"pairs": studies / "b"},
        "no such file or": {"pairs": tmp_path / "none"},
        "no study is named z": {"leave_out": ["z"]},
        "holds out every patient": {"leave_out": ["a <b>", "b", "c"]},
        "steps must be": {"steps": 0},
        "has no refiner": {"bundle": COARSE},
        "would be replaced": {"output_dir": tmp_path / "existing"},
        "into the starting bundle": {"bundle": initial_bundle, "output_dir": initial_bundle.parent},
    }
    for message, arguments in invalid_arguments.items():
        with pytest.raises(UsageError, match=message):
            adapt_abdomen(**{"pairs": studies, "output_dir": tmp_path / "out"} | arguments)
    assert not (tmp_path / "out").exists()
