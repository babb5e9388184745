import pytest

from shared_ops.adaptation.acceptance import AcceptanceResult
from shared_ops.adaptation.report import AdaptationReport
from shared_ops.adaptation.runner import run_adaptation
from shared_ops.adaptation.strategy import CaseSplit, RunDescription, TargetData
from shared_ops.bundling import Bundle
from shared_ops.bundling.export import rewrite_bundle
from shared_ops.bundling.shipped import HIPPOCAMPUS
from tests.helpers import load_json


class FakeStrategy:
    """Instead of training, it changes `min_ml`, which identifies the adapted bundle."""

    experiment_name = "fake"

    def __init__(self, rejection_reasons):
        self.initial_model = Bundle(HIPPOCAMPUS)
        self.acceptance = AcceptanceResult(["Summary."], rejection_reasons, None, {})

    def prepare_data(self, work_directory):
        return TargetData([{}, {}], {"DOE_JANE": "unreadable"}, {"DOE_JANE": "patient-1"})

    def split_cases(self, data):
        return CaseSplit(data.cases[:1], data.cases[1:])

    def describe_run(self, data, split):
        return RunDescription([], [], {})

    def train_model(self, run):
        rewrite_bundle(self.initial_model, run.directory / "bundle", {"min_ml": 1000})
        return Bundle(run.directory)

    def compare_models(self, run, adapted_model):
        return AdaptationReport(self.acceptance, {"fake_format": 1}, "Fake", [])


@pytest.mark.parametrize(("reasons", "weights"), [([], "adapted"), (["Worse."], "starting")])
def test_the_acceptance_result_selects_the_bundle(tmp_path, reasons, weights):
    result = run_adaptation(FakeStrategy(reasons), tmp_path, track=False)
    assert (Bundle(result.bundle).config["min_ml"] == 1000) == (weights == "adapted")
    report = load_json(tmp_path / "report.json")
    assert (report["fake_format"], report["weights"]) == (1, weights)
    assert report["verified"] == (weights == "adapted")
    assert report["failures"] == {"patient-1": "unreadable"}
    assert "patient-1" in result.page.read_text()
    assert list(result.failures) == ["DOE_JANE"]
