from types import SimpleNamespace

import pytest
import torch
from mlflow import MlflowClient

from shared_ops.bundling import Bundle
from shared_ops.engines import GanTrainer
from shared_ops.losses import CddGanLoss
from shared_ops.networks import (
    BottleneckEncoder,
    BottleneckGenerator,
    Discriminator,
    Gan,
    PatchEncoder,
    SpatialGenerator,
)
from shared_ops.utils.files import compute_file_hash
from tests.helpers import train_mri

DOMAINS = ["a", "b", "c", "d"]


def compute_gradients(loss, iteration):
    torch.manual_seed(0)
    gan = Gan(
        SpatialGenerator(DOMAINS, 2, 4, 1), Discriminator(PatchEncoder([4, 4]), 3, DOMAINS, True)
    )
    state = SimpleNamespace(device=torch.device("cpu"), iteration=iteration)
    trainer = SimpleNamespace(network=gan, state=state, losses=loss, noise=0.3, interval=2)
    trainer.mixed_precision = False
    batch = {
        "image": torch.rand(3, 1, 16, 16),
        "domain": torch.arange(3),
        "identity": torch.arange(3),
    }
    terms = GanTrainer._compute_loss_terms(trainer, batch)
    terms["loss"].backward()
    return terms, gan.generator.decoder.change.weight.grad, gan.discriminator.real.weight.grad


def test_each_network_gets_gradients_only_from_its_loss():
    loss = CddGanLoss(1, 1, 1, 1, 1, 1)
    _, generator, discriminator = compute_gradients(loss, 1)
    _, generator_only, skipped = compute_gradients(loss, 2)
    assert generator.any()
    assert torch.equal(generator, generator_only)
    assert skipped is None
    terms, _, reweighted = compute_gradients(CddGanLoss(5, 1, 0, 0, 0, 0), 1)
    assert torch.equal(discriminator, reweighted)
    assert "cycle" not in terms


def test_the_papers_generator_passes_only_256_values():
    generator = BottleneckGenerator(DOMAINS, 50, 1).eval()
    image = torch.rand(1, 1, 64, 64)
    assert isinstance(generator.encoder, BottleneckEncoder)
    assert generator.encoder(image).numel() == 256
    assert generator.decoder.seed.weight.shape == (256 * 64, 256 + 4 + 50)
    assert generator(image).shape == image.shape


def test_domain_and_noise_both_change_the_output(toy_generator):
    generator = Bundle(toy_generator).get("network")
    image = torch.rand(1, 1, 31, 45)
    default_output = generator(image)
    assert default_output.shape == image.shape
    assert not torch.allclose(default_output, generator(image, torch.tensor([1])))
    assert not torch.allclose(default_output, generator(image, None, torch.ones(1, 8)))


def test_a_resumed_gan_equals_an_uninterrupted_one_and_logs_its_samples(
    crops, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    settings = {"epochs": 2, "val_interval": 1, "network_def#channels": 4}
    uninterrupted = train_mri("cddgan_disentangle", crops, tmp_path / "uninterrupted", **settings)
    settings["track"] = True
    run = tmp_path / "interrupted"
    start_epoch = GanTrainer._start_epoch

    def interrupt_second_epoch(trainer):
        if trainer.state.epoch == 2:
            raise KeyboardInterrupt
        start_epoch(trainer)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(GanTrainer, "_start_epoch", interrupt_second_epoch)
        train_mri("cddgan_disentangle", crops, run, **settings)
    resumed = train_mri("cddgan_disentangle", crops, run, resume=True, **settings)
    assert compute_file_hash(resumed / "models/model.pt") == compute_file_hash(
        uninterrupted / "models/model.pt"
    )
    client = MlflowClient(f"sqlite:///{run / 'mlruns.db'}")
    (mlflow_run,) = client.search_runs(
        [client.get_experiment_by_name("cddgan_disentangle").experiment_id]
    )
    assert len(client.list_artifacts(mlflow_run.info.run_id, "samples")) == 2
    assert {"train_cycle", "train_discriminator", "val_edge_agreement"} <= set(
        mlflow_run.data.metrics
    )
    assert {path.name for path in tmp_path.iterdir()} == {"uninterrupted", "interrupted"}
