import json

import onnxruntime
import pytest
import torch

from shared_ops.bundling import Bundle
from shared_ops.bundling.weights import load_weights
from shared_ops.workflows.score import score
from shared_ops.workflows.segment import segment
from tests.ecosystem.pages import read_code_blocks, run_script
from tests.helpers import BUNDLES, CT_NAMES, MRI_NAMES, REAL_DATA, ROOT, load_json, needs_real_data

parametrize_bundles = pytest.mark.parametrize("name", CT_NAMES + MRI_NAMES)


@needs_real_data
@parametrize_bundles
def test_the_metadata_is_verified(name, work_directory):
    (work_directory / "schema.json").symlink_to(
        REAL_DATA.parent / "reference" / "meta_schema_20240725.json"
    )
    assert "verified with no error" in run_script(
        read_code_blocks("model-zoo.md", BUNDLE=BUNDLES / name)[0], work_directory
    )


@parametrize_bundles
def test_the_exports_give_the_networks_output(name, work_directory):
    rows = (ROOT / "docs" / "model-zoo.md").read_text().splitlines()
    shape = next(row for row in rows if row.startswith(f"| `{name}`")).split("`")[-2]
    run_script(
        read_code_blocks("model-zoo.md", BUNDLE=BUNDLES / name, SHAPE=shape)[1], work_directory
    )
    bundle = Bundle(BUNDLES / name)
    network = (
        load_weights(bundle.get("network_def"), bundle.weights_path).eval().requires_grad_(False)
    )
    image = torch.rand(*map(int, shape.split(",")), generator=torch.Generator().manual_seed(0))
    session = onnxruntime.InferenceSession(work_directory / "model.onnx")
    (exported,) = session.run(None, {session.get_inputs()[0].name: image.numpy()})
    assert torch.allclose(torch.from_numpy(exported), network(image), atol=1e-3)
    cropped = image[..., 3:]
    assert torch.allclose(
        torch.jit.load(work_directory / "model.ts")(cropped), network(cropped), atol=1e-4
    )


@needs_real_data
@parametrize_bundles
def test_evaluate_runs_and_agrees_with_score(name, work_directory):
    data = REAL_DATA / ("btcv" if name in CT_NAMES else "hippocampus")
    lists = load_json(data / "split.json")
    cases = lists["validation"][: 1 if name in CT_NAMES else 6]
    absolute = [
        [{key: str(data / path) for key, path in case.items()} for case in section]
        for section in (lists["training"][:2], cases)
    ]
    (work_directory / "split.json").write_text(
        json.dumps(dict(zip(("training", "validation"), absolute, strict=True)))
    )
    output = run_script(
        read_code_blocks("model-zoo.md", BUNDLE=BUNDLES / name, DATA=work_directory)[2],
        work_directory,
    )
    metrics = dict(line.split() for line in output.splitlines() if line.startswith("val_"))
    assert metrics
    if "labels" in Bundle(BUNDLES / name).config:
        segment([data / case["image"] for case in cases], work_directory / "out", BUNDLES / name)
        mean = score(work_directory / "out", (data / cases[0]["label"]).parent).summary[-1]["dice"]
        assert float(metrics["val_mean_dice"]) == pytest.approx(mean, abs=1e-4)
