import json
import shutil

import pytest

from shared_ops.adaptation import cddgan_evaluation, domain_shift
from shared_ops.bundling import Bundle
from shared_ops.bundling.bundle import read_config
from shared_ops.bundling.weights import compute_weights_hash, read_weights
from shared_ops.cli.main import main
from shared_ops.engines import GanTrainer
from shared_ops.engines.trainer import PatchTrainer
from shared_ops.phantom.crops import generate_crop
from shared_ops.training.runner import FINE_TUNING
from shared_ops.utils.errors import UsageError
from shared_ops.utils.files import compute_file_hash
from shared_ops.workflows.adapt_hippocampus import adapt_hippocampus
from shared_ops.workflows.segment import segment
from shared_ops.workflows.shift import shift
from tests.helpers import load_array, load_json, save_nifti

# With fewer steps, batch norm has not converged, and every cohort scores at chance level.
CLASSIFIER_STEPS = 120


def write_cohort(directory, seeds, blur=0.5):
    for seed in seeds:
        save_nifti(directory / f"p{seed}.nii", generate_crop(seed, blur)[0])
    return directory


def test_shift_detects_another_scanner_and_lists_a_bad_scan(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(domain_shift, "CLASSIFIER_STEPS", CLASSIFIER_STEPS)
    cohort_a = write_cohort(tmp_path / "a", range(10))
    cohort_b = write_cohort(tmp_path / "b", range(10, 20), blur=1.5)
    (cohort_b / "broken.nii").write_text("no scan")
    assert main(["shift", str(cohort_a), str(cohort_b), "-o", str(tmp_path / "out")]) == 1
    assert "Different:" in capsys.readouterr().out
    report = load_json(tmp_path / "out/report.json")
    assert (report["verdict"], report["confusion"]) == ("different", [[5, 0], [0, 5]])
    assert list(report["failures"]) == [str(cohort_b / "broken.nii")]


def test_shift_is_invariant_to_intensity_scale_and_crop_size(tmp_path, monkeypatch):
    monkeypatch.setattr(domain_shift, "CLASSIFIER_STEPS", CLASSIFIER_STEPS)
    for seed in range(20):
        image = generate_crop(seed)[0]
        save_nifti(tmp_path / f"a/p{seed}.nii", image)
        save_nifti(tmp_path / f"b/p{seed}.nii", 1024 * image[1:-1, 2:-2, 3:-3])
    result = shift(tmp_path / "a", tmp_path / "b")
    assert (result.verdict, result.classification.accuracy) == ("no difference found", 0.5)


def test_shift_finds_two_halves_of_one_cohort_at_chance(tmp_path, monkeypatch):
    monkeypatch.setattr(domain_shift, "CLASSIFIER_STEPS", CLASSIFIER_STEPS)
    result = shift(
        write_cohort(tmp_path / "a", range(40)), write_cohort(tmp_path / "b", range(40, 80))
    )
    assert result.verdict == "no difference found"


def test_adapt_refuses_a_source_without_one_of_the_parts(toy_unet, crops, tmp_path):
    source = shutil.copytree(crops, tmp_path / "source")
    for path in source.glob("labels/*"):
        save_nifti(path, load_array(path).clip(max=1))
    with pytest.raises(UsageError, match="no training case shows posterior"):
        adapt_hippocampus(crops, source, tmp_path / "out", toy_unet)
    assert not (tmp_path / "out").exists()


def test_shift_with_few_subjects_is_inconclusive_and_replaces_nothing(crops, tmp_path, capsys):
    arguments = ["shift", str(crops), str(crops / "images")]
    assert main(arguments) == 0
    assert "6 in A, 8 in B\nInconclusive" in capsys.readouterr().out
    (tmp_path / "report.json").write_text("existing")
    assert main([*arguments, "-o", str(tmp_path)]) == 2
    assert main(["shift", str(crops), str(crops / "labels")]) == 2


def test_adapt_resumes_and_writes_a_bundle_and_a_report(toy_unet, crops, tmp_path, monkeypatch):
    monkeypatch.setattr(domain_shift, "CLASSIFIER_STEPS", 2)
    monkeypatch.setattr(cddgan_evaluation, "MIN_SUBJECTS", 2)
    # At the default rate, two steps change the toy model by about the acceptance limit.
    initial_bundle = shutil.copytree(toy_unet, tmp_path / "start")
    config = read_config(initial_bundle, "train") | {"learning_rate": 3e-5, "freeze_norm_after": 0}
    (initial_bundle / "configs/train.json").write_text(json.dumps(config))
    scans = write_cohort(tmp_path / "new <b>", range(20, 23), blur=1)
    output_directory = scans / "out"
    (scans / "broken.nii").write_text("no scan")

    def run_adaptation():
        return adapt_hippocampus(
            scans, crops, output_directory, initial_bundle, steps=2, self_training=True, track=False
        )

    def raise_interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(PatchTrainer, "_compute_loss_terms", raise_interrupt)
        run_adaptation()
    monkeypatch.setattr(GanTrainer, "_compute_loss_terms", raise_interrupt)
    result = run_adaptation()
    report = load_json(output_directory / "report.json")
    page = result.page.read_text()
    assert report["weights"] == "adapted"
    assert list(report["classifier"]) == ["before", "after"]
    old, new = (
        compute_weights_hash(read_weights(b / "models/model.pt"))
        for b in (initial_bundle, result.bundle)
    )
    assert old != new
    assert Bundle(result.bundle).metadata["provenance"]["unet"]["cases"] == 12
    assert page.count("<img") == 4
    assert "new &lt;b&gt;/broken.nii" in page
    assert "new <b>" not in page
    shutil.rmtree(output_directory / "work")
    assert len(segment(scans, tmp_path / "masks", result.bundle).results) == 3
    assert not any(str(tmp_path) in path.read_text() for path in result.bundle.rglob("*.json"))


def test_adapt_gives_equal_weights_for_any_scan_path(toy_unet, crops, tmp_path):
    generators = set()
    for name in ("first", "second", "third"):
        scans = write_cohort(tmp_path / name, range(20, 24), blur=1)
        output_directory = tmp_path / f"{name} out"
        adapt_hippocampus(scans, crops, output_directory, toy_unet, steps=2, track=False)
        (weights,) = output_directory.glob("work/*/generator/bundle/models/model.pt")
        generators.add(compute_weights_hash(read_weights(weights)))
    assert len(generators) == 1


@pytest.mark.parametrize(
    ("subject_field", "is_classified"), [({}, True), ({"subject": "one"}, False)]
)
def test_the_classifier_takes_the_sources_subjects_from_its_datalist(
    toy_unet, crops, tmp_path, monkeypatch, subject_field, is_classified
):
    monkeypatch.setattr(domain_shift, "CLASSIFIER_STEPS", 2)
    monkeypatch.setattr(cddgan_evaluation, "MIN_SUBJECTS", 2)
    # The directory name must not be parsed as a subject id.
    source = shutil.copytree(crops, tmp_path / ("source" if subject_field else "sub-study"))
    lists = load_json(source / "split.json")
    lists["validation"] = [case | subject_field for case in lists["validation"]]
    (source / "split.json").write_text(json.dumps(lists))
    scans = write_cohort(tmp_path / "new", [20, 21])
    output_directory = tmp_path / "out"
    adapt_hippocampus(scans, source, output_directory, toy_unet, steps=2, track=False)
    assert bool(load_json(output_directory / "report.json")["classifier"]) == is_classified


def test_adapt_keeps_the_starting_weights_if_training_degrades_them(
    toy_unet, crops, tmp_path, monkeypatch
):
    monkeypatch.setitem(FINE_TUNING, "peak", 100)
    scans = write_cohort(tmp_path / "new", [20])
    output_directory = tmp_path / "out"
    arguments = [
        "adapt",
        "hippocampus",
        str(scans),
        "--source",
        str(crops),
        "-o",
        str(output_directory),
    ]
    assert main([*arguments, "--bundle", str(toy_unet), "--steps", "2"]) == 0
    assert load_json(output_directory / "report.json")["weights"] == "starting"
    assert compute_file_hash(output_directory / "bundle/models/model.pt") == compute_file_hash(
        toy_unet / "models/model.pt"
    )


def test_several_sites_give_one_bundle_and_volumes_by_site(toy_unet, crops, tmp_path, capsys):
    sites = [
        f"{n}={write_cohort(tmp_path / n, [seed], blur=1)}"
        for seed, n in ((20, "north"), (21, "south"))
    ]
    options = ["--source", str(crops), "--bundle", str(toy_unet), "--steps", "2", "--no-track"]
    assert main(["adapt", "hippocampus", *sites, "-o", str(tmp_path / "out"), *options]) == 0
    report = load_json(tmp_path / "out" / "report.json")
    for stage in ("before", "after"):
        assert list(report[stage]["sites"]) == ["north", "south"]
        assert 0 < report[stage]["rescan_cv"][0] < 20
    assert "Volume at south, 1 crops" in capsys.readouterr().out
    (generator,) = tmp_path.glob("out/work/*/generator/bundle")
    assert Bundle(generator).config["domains"] == ["source", "north", "south"]
