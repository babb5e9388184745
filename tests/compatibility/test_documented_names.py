"""The Python names that the manual of version 0.1.0 shows. Do not edit them to follow a rename."""

import inspect
import pkgutil
from importlib.util import find_spec

import pytest

TRANSFORMS = [
    *("RandAlignedPatchd", "RandBetaMixd", "ToPairedCased", "TeacherMapd", "OneHotTeacherd"),
    *("RandGuessd", "OnKeyd", "RandOrganPatchd", "RandResectd", "RandDeEnhanced", "RandDiseased"),
    *("RandScannerd", "RandPriord", "RandSlicesd", "RandPowerd", "RandElasticd", "RandOffCentred"),
    *("DistortScand", "ToCropsd", "CropsToScand", "RandCropPatchd", "RandCropSliced"),
    "RandMriScannerd",
]
# Each function with its released parameters, in their order.
PARAMETERS = {
    "workflows.segment.segment": "inputs output_dir bundle device",
    "workflows.segment.plan": "inputs output_dir bundle device",
    "workflows.measure.measure": "output_dir exclude",
    "workflows.score.score": "predicted truth output_dir mapping tolerance_mm images",
    "workflows.register.register": "fixed moving output_dir labels device",
    "workflows.adapt.adapt_abdomen": "pairs output_dir bundle device steps leave_out track",
    "workflows.adapt_hippocampus.adapt_hippocampus": (
        "scans source output_dir bundle device steps self_training track"
    ),
    "workflows.shift.shift": "cohort_a cohort_b output_dir device",
    "workflows.train.train": "data bundle start device steps model track",
    "workflows.experiments.run.experiment": (
        "name output_dir data external methods folds only_folds steps "
        "full_supervision smoke device track"
    ),
    "workflows.pack.pack": "output_dir bundles name",
    "workflows.demo.demo": "output_dir device",
    "workflows.benchmarks.run.benchmark": (
        "scan parts head bundle device repeats peers_python label_python"
    ),
    "phantom.pairs.simulate_noncontrast": "scan labels seed motion_mm slice_mm noise_hu",
    "ecosystem.auto3dseg.write_templates": "folder",
    "ranks.join": "",
}
OTHER_NAMES = [
    "bundling.shipped.HIPPOCAMPUS",
    # The generated Auto3DSeg templates import these.
    "ecosystem.auto3dseg.Algo",
    "ecosystem.auto3dseg.InferClass",
    "ecosystem.auto3dseg.main",
]
# Run with `python -m`, or imported by MONAI Label's generated `main.py`.
MODULES = [
    "cli.__main__",
    "ecosystem.label_app",
    "ecosystem.label_server",
    "phantom.shape_model",
    "workflows.measurement_study",
    "workflows.quality_study",
    "workflows.repeatability_study",
]


def test_documented_names_import():
    for name in [*OTHER_NAMES, *(f"transforms.{name}" for name in TRANSFORMS)]:
        assert pkgutil.resolve_name(f"shared_ops.{name}")


def test_documented_modules_exist():
    assert [name for name in MODULES if not find_spec(f"shared_ops.{name}")] == []


@pytest.mark.parametrize("name", PARAMETERS)
def test_a_documented_function_keeps_its_parameters(name):
    expected = PARAMETERS[name].split()
    parameters = inspect.signature(pkgutil.resolve_name(f"shared_ops.{name}")).parameters
    assert list(parameters)[: len(expected)] == expected
