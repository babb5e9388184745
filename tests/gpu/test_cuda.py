"""Each CUDA path against the CPU. Run with `make test-gpu`."""

import pytest
import torch

from shared_ops.bundling.weights import read_tensors
from shared_ops.engines.cuda_graph import WARMUP_STEP_COUNT, GraphedStep
from shared_ops.metrics.overlap import compute_dice
from shared_ops.tasks.abdomen import RandContrastd
from shared_ops.workflows.segment import segment
from tests.helpers import get_mask_path, load_array, train_ct, train_mri

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
CUDA = torch.device("cuda:0")


def read_losses(run_directory):
    return read_tensors(run_directory / "checkpoint.pt")["trainer"]["epoch_losses"]


@pytest.fixture
def replay_count(monkeypatch):
    count = [0]
    replay = torch.cuda.CUDAGraph.replay

    def count_replay(graph):
        count[0] += 1
        replay(graph)

    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", count_replay)
    return count


def test_the_abdomen_mask_equals_that_of_the_cpu(phantom, tmp_path):
    masks = []
    for device in ("cpu", "cuda"):
        segment(phantom[0], tmp_path / device, device=device)
        masks.append(load_array(get_mask_path(tmp_path / device, "ct")))
    assert compute_dice(*masks, 13).min() > 0.97


@pytest.mark.parametrize("name", ["coarse_unetr", "contrastmix_refine", "unet_retrain"])
def test_a_cuda_graph_learns_like_the_cpu(name, dataset, crops, tmp_path, replay_count):
    train, data = (train_mri, crops) if name == "unet_retrain" else (train_ct, dataset)
    for device in ("cpu", "cuda"):
        train(name, data, tmp_path / device, epochs=4, steps_per_epoch=20, device=device)
    # The step is captured again when batch norm is frozen.
    assert replay_count[0] >= 80 - 2 * WARMUP_STEP_COUNT
    cpu_losses = read_losses(tmp_path / "cpu")
    cuda_losses = read_losses(tmp_path / "cuda")
    assert cuda_losses[0] - cuda_losses[-1] > 0.5 * (cpu_losses[0] - cpu_losses[-1]) > 0


def test_a_checkpoint_resumes_on_the_other_device(dataset, tmp_path):
    for epoch, device in enumerate(("cuda", "cpu", "cuda"), start=1):
        settings = {"epochs": epoch, "steps_per_epoch": 6, "device": device, "resume": epoch > 1}
        train_ct("coarse_unetr", dataset, tmp_path, **settings)
    first, _, last = read_losses(tmp_path)
    assert last < first


def test_a_failed_capture_runs_eagerly_and_warns(capsys):
    step = GraphedStep(lambda: torch.rand(1, device=CUDA).item(), CUDA)
    values = {step() for _ in range(WARMUP_STEP_COUNT + 3)}
    assert len(values) == WARMUP_STEP_COUNT + 3
    assert capsys.readouterr().err.count("capture failed") == 1


def test_an_augmentation_follows_its_seed():
    data = {"image": 100 * torch.randn(1, 16, 16, 16, device=CUDA)}
    first, repeated, other = (RandContrastd().set_random_state(s)(data)["image"] for s in (0, 0, 1))
    assert torch.equal(first, repeated)
    assert not torch.equal(first, other)
