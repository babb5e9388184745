"""Each comparison method fits a small batch, and its distinguishing component has an effect."""

from copy import deepcopy
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from monai.bundle import ConfigParser

from shared_ops.baselines.cycle_gan import Critic
from shared_ops.baselines.dou import DouLoss
from shared_ops.baselines.roth import RothCascade, compute_candidate_region
from shared_ops.baselines.unmixed import Unmixedd
from shared_ops.baselines.zhu import OrganIdd, remove_small_components
from shared_ops.bundling.bundle import read_config
from shared_ops.bundling.shipped import ABDOMEN, COARSE, GENERATOR, HIPPOCAMPUS
from shared_ops.engines import GanTrainer
from shared_ops.inferers.prediction import OrganMap, Predictor
from shared_ops.losses import SparseDiceCELoss
from shared_ops.networks import Cascade
from shared_ops.training.runner import build_train_config

ORGAN_SETTINGS = {"labels": ["bright", "dim"], "device": "cpu"}
SMALL_NETWORK_SETTINGS = ORGAN_SETTINGS | {"coarse_network#channels": [8, 8, 8, 8]}
DOMAIN_SETTINGS = {"domains": ["source", "dark"], "device": "cpu"}


def build_components(bundle, overlays, settings, *ids):
    torch.manual_seed(0)
    merged = {}
    for name in overlays:
        merged |= read_config(bundle, name)
    parser = ConfigParser(build_train_config(bundle, merged | settings))
    return [parser.get_parsed_content(config_id) for config_id in ids]


def make_block_volumes():
    """Two samples with a bright block, id 1, and a dim one, id 2."""
    label = torch.zeros(2, 1, 24, 24, 12)
    label[0, :, 4:10, 4:12, 2:10] = label[1, :, 14:20, 12:20, 2:10] = 1
    label[0, :, 14:20, 10:18, 2:10] = label[1, :, 4:10, 2:10, 2:10] = 2
    noise = 0.02 * torch.randn(label.shape, generator=torch.Generator().manual_seed(0))
    return torch.tensor([0.2, 0.9, 0.55])[label.long()] + noise, label


def make_slice_batch():
    """Four slices of the source, and the same four much darker."""
    image, label = (
        volume[..., 4:6].movedim(4, 1).reshape(4, 1, 24, 24) for volume in make_block_volumes()
    )
    both = {"image": torch.cat([image, image**3]), "label": (label == 1).float().repeat(2, 1, 1, 1)}
    return both | {"domain": torch.tensor([0] * 4 + [1] * 4)}


def fit_network(network, compute_terms, step_count=40, learning_rate=0.01):
    """Train `network`; return the loss terms of the first and the last step."""
    torch.manual_seed(0)
    optimizer = torch.optim.Adam(network.parameters(), learning_rate)
    history = []
    for _ in range(step_count):
        terms = compute_terms()
        terms = terms if isinstance(terms, dict) else {"loss": terms}
        optimizer.zero_grad()
        terms["loss"].backward()
        optimizer.step()
        history.append({name: term.item() for name, term in terms.items()})
    return history[0], history[-1]


def have_different_weights(first, second):
    return not all(map(torch.equal, first.parameters(), second.parameters()))


def is_training_changed_by(network, change, batch):
    """Return whether three steps give different weights after `change` removes a loss term."""
    baseline, ablated, repeated = (deepcopy(network) for _ in range(3))
    change(ablated)
    for model in (baseline, ablated, repeated):
        fit_network(model, lambda model=model: model.compute_loss_terms(batch), 3)
    assert not have_different_weights(baseline, repeated)
    return have_different_weights(baseline, ablated)


@pytest.mark.parametrize(("overlays", "component"), [(["unet3d"], "skips"), ([], "transformer")])
def test_single_networks_learn_and_use_their_distinguishing_component(overlays, component):
    network, loss = build_components(
        COARSE, ["plain", *overlays], SMALL_NETWORK_SETTINGS, "coarse_network", "loss"
    )
    image, label = make_block_volumes()
    first, last = fit_network(network, lambda: loss(network(image), label), 60)
    assert last["loss"] < first["loss"] / 2
    before = network(image)
    if component == "transformer":
        network.bottleneck = torch.nn.Identity()
    for level in network.decoder if component == "skips" else ():
        level.register_forward_pre_hook(lambda _, inputs: (inputs[0], 0 * inputs[1]))
    assert (network(image) - before).abs().max() > 0.1


def test_rap_net_refiner_segments_the_organ_of_its_prior():
    network, loss = build_components(ABDOMEN, ["plain"], ORGAN_SETTINGS, "refiner_network", "loss")
    image, label = (volume[:1].repeat(2, 1, 1, 1, 1) for volume in make_block_volumes())
    expected = (label == torch.tensor([1, 2]).view(2, 1, 1, 1, 1)).float()

    def compute_refiner_loss(prior):
        return loss(network(torch.cat([image, prior], 1)), expected)

    first, last = fit_network(network, lambda: compute_refiner_loss(expected.roll(1, 2)))
    assert last["loss"] < first["loss"] / 4
    assert compute_refiner_loss(0 * expected) > 3 * last["loss"]


def test_roth_learns_only_within_the_first_stages_candidates():
    first, loss = build_components(
        COARSE, ["plain", "unet3d", "roth"], SMALL_NETWORK_SETTINGS, "coarse_network", "loss"
    )
    image, label = make_block_volumes()
    start, end = fit_network(
        first, lambda: loss(first(image), label, compute_candidate_region(image, None)), 60
    )
    assert end["loss"] < start["loss"] / 4
    with torch.no_grad():
        region = compute_candidate_region(image, first)
        logits = first(image)
        assert region[label > 0].all()
        assert region.float().mean() < 0.7
        assert loss(logits, label.masked_fill(~region, 2), region) == loss(logits, label, region)
        # Rare classes have larger weights.
        background_logits = torch.tensor([5.0, 0, 0]).view(1, 3, 1, 1, 1).expand_as(logits)
        unweighted_loss = torch.nn.functional.cross_entropy(background_logits, label[:, 0].long())
        assert loss(background_logits, label, torch.ones_like(region)) > 2 * unweighted_loss
        cascade_labels = RothCascade(first, lambda _: -background_logits)(image).argmax(
            1, keepdim=True
        )
    assert torch.equal(cascade_labels > 0, region)


def test_zhu_averages_three_scales_that_each_see_only_their_window():
    windows = [[24, 24, 12], [12, 12, 6], [6, 6, 3]]
    settings = ORGAN_SETTINGS | {
        "refiner_network#windows": windows,
        "refiner_network#channels": [8] * 3,
    }
    settings |= {"coarse_inferer": "unused", "inferer#margin_mm": 3}
    network, loss, inferer = build_components(
        ABDOMEN, ["plain", "zhu"], settings, "refiner_network", "loss", "inferer"
    )
    image, label = make_block_volumes()
    patches = [
        OrganIdd(windows)({"image": image[index], "label": label[index], "organ": index + 1})
        for index in (0, 1)
    ]
    inputs, masks = (torch.stack([patch[key] for patch in patches]) for key in ("image", "label"))
    assert loss(40 * masks - 20, masks) < 0.01
    assert loss(20 - 40 * masks, masks) > 10
    first, last = fit_network(network, lambda: loss(network(inputs), masks))
    assert last["loss"] < first["loss"] / 2

    perturbed = inputs.clone()
    perturbed[:, 0, :6, :6, :3] += 0.5
    with torch.no_grad():
        is_affected = (network.eval()(perturbed) - network(inputs)).abs().amax(0) > 1e-4
        assert [bool(scale[6:].any()) for scale in is_affected] == [True, True, False]
        assert [bool(scale[12:].any()) for scale in is_affected] == [True, False, False]
        box = (slice(2, 22), slice(2, 22), slice(1, 11))
        predictor = Predictor(Cascade(torch.nn.Identity(), network))
        organ = inferer.refine_organ(1, image[0, 0], OrganMap(box, None), predictor)
        scales = network(inputs[:1])[0].sigmoid()
    kept = organ.values > 0
    assert torch.allclose(organ.values[kept], scales.mean(0)[kept], atol=0.05)
    assert not torch.allclose(organ.values[kept], scales[0][kept], atol=0.05)


def test_zhu_removes_components_below_a_fifth_of_the_largest():
    probability = torch.zeros(40, 1, 1)
    probability[:20] = probability[22:26] = probability[30:33] = 0.9
    assert torch.equal(remove_small_components(probability, 0.2)[:30], probability[:30])
    assert not remove_small_components(probability, 0.2)[30:].any()


def test_dou_keeps_statistics_per_phase_and_distillation_reduces_their_divergence():
    network, loss = build_components(
        COARSE, ["plain", "unet3d", "dou"], SMALL_NETWORK_SETTINGS, "coarse_network", "loss"
    )
    image, label = make_block_volumes()
    image[1] = image[1] / 4
    undistilled = deepcopy(network)
    first, last = fit_network(network, lambda: loss(network(image), label), 60)
    _, undistilled_terms = fit_network(
        undistilled, lambda: DouLoss(0, 2)(undistilled(image), label), 60
    )
    assert last["loss"] < first["loss"] / 2
    assert last["distillation"] < undistilled_terms["distillation"] / 2
    contrast, noncontrast = network.encoder[0][0][1].norms.values()
    assert not torch.allclose(contrast.running_mean, noncontrast.running_mean, atol=0.02)


def test_dou_adds_the_losses_of_the_two_phases():
    _, label = make_block_volumes()
    logits = torch.zeros(2, 3, *label.shape[2:])
    phase_losses = [SparseDiceCELoss()(logits[:1], half) for half in label.chunk(2)]
    assert DouLoss(0.5, 2)(logits, label)["loss"] == pytest.approx(sum(phase_losses))


def test_synseg_segments_the_new_phase_without_its_labels():
    settings = ORGAN_SETTINGS | {"coarse_network#channels": [8, 8]}
    (network,) = build_components(COARSE, ["plain", "synseg"], settings, "network")
    image, label = (volume[..., 4:6] for volume in make_block_volumes())
    batch = {"image": torch.cat([image, image**3]), "label": torch.cat([label, 0 * label])}
    assert is_training_changed_by(network, lambda n: n.synthesis.weights.update(as_target=0), batch)
    assert is_training_changed_by(network, lambda n: n.synthesis.weights.update(cycle=0), batch)
    first, last = fit_network(network, lambda: network.compute_loss_terms(batch), 80, 0.005)
    assert last["segmentation"] < first["segmentation"] / 2
    real = make_slice_batch()["image"]
    translation_error = (network.synthesis.to_target(real[:4]) - real[4:]).abs().mean()
    assert translation_error < 0.8 * (real[:4] - real[4:]).abs().mean()


def test_generator_and_critic_losses_have_disjoint_gradients():
    critic = Critic([4, 4], pool=5)
    fake = torch.rand(2, 1, 16, 16, requires_grad=True)
    generator_loss, critic_loss = critic(torch.rand(2, 1, 16, 16), fake)
    generator_loss.backward()
    assert fake.grad.any()
    assert all(weight.grad is None for weight in critic.parameters())
    fake.grad = None
    critic_loss.backward()
    assert fake.grad is None
    assert all(weight.grad is not None for weight in critic.parameters())


def test_unet_p_learns_slices():
    network, loss = build_components(HIPPOCAMPUS, ["plain"], {}, "network_def", "loss")
    batch = make_slice_batch()
    first, last = fit_network(
        network, lambda: loss(network(batch["image"][:4]), batch["label"][:4])
    )
    assert last["loss"] < first["loss"] / 4


def test_sd_net_reconstructs_slices_and_trains_its_segmenter_only_on_the_source():
    (network,) = build_components(GENERATOR, ["sd_net"], DOMAIN_SETTINGS, "network")
    batch = make_slice_batch()
    assert is_training_changed_by(network, lambda n: setattr(n, "mask_weight", 0), batch)
    before = deepcopy(network)
    fit_network(
        before,
        lambda: before.compute_loss_terms(
            batch | {"label": batch["label"] * (batch["domain"] == 0).view(-1, 1, 1, 1)}
        ),
        60,
        0.005,
    )
    first, last = fit_network(network, lambda: network.compute_loss_terms(batch), 60, 0.005)
    assert not have_different_weights(network, before)
    assert all(last[name] < first[name] / 2 for name in ("image", "mask"))
    image = batch["image"][4:]
    (source, dark) = batch["domain"].chunk(2)
    assert not torch.equal(network.eval()(image, source), network(image, dark))


def test_sa_gan_translates_towards_the_source_and_uses_its_mask_loss():
    (network,) = build_components(GENERATOR, ["sa_gan"], DOMAIN_SETTINGS, "network_def")
    network.segment = lambda image: (20 * (image - 0.8)).sigmoid()
    batch = make_slice_batch()
    assert is_training_changed_by(network, lambda n: setattr(n, "mask_weight", 0), batch)
    fit_network(network, lambda: network.compute_loss_terms(batch), 80, 0.003)
    (source, dark) = batch["image"].chunk(2)
    domains = batch["domain"].chunk(2)
    assert torch.equal(network(source, domains[0]), source)
    assert (network(dark, domains[1]) - source).abs().mean() < 0.8 * (dark - source).abs().mean()


def test_without_mixing_both_phases_are_unchanged():
    batch = {"a": torch.rand(3, 1, 2), "b": torch.rand(3, 1, 2)}
    joined = Unmixedd({"image": ["a", "b"]}, 0.5, 0.5, False)(batch)["image"]
    assert torch.equal(joined, torch.cat([batch["a"], batch["b"]]))


def test_contrastmix_fits_the_teacher_and_uses_pseudo_labels_and_mixing():
    ids = ("refiner_network", "student#loss", "student#mixing")
    network, loss, mixing = build_components(ABDOMEN, ["plain"], ORGAN_SETTINGS, *ids)
    (unmixed,) = build_components(ABDOMEN, ["plain", "unmixed"], ORGAN_SETTINGS, "student#mixing")
    image, label = make_block_volumes()
    teacher = (label == 1).float()
    ones = torch.ones_like(label)
    phases = [torch.cat([item, teacher.roll(1, 2)], 1) for item in (image, image / 2)]
    batch = dict(zip(("contrast", "noncontrast"), phases, strict=True))
    batch |= {"teacher": teacher, "guess": teacher.roll(1, 3), "overlap": ones, "weight": ones}

    def train_student(mixing, guess_weight, steps):
        student = deepcopy(network)
        loss.guess_weight = guess_weight
        mixing.set_random_state(0)

        def compute_terms():
            mixed, *targets = mixing(batch).values()
            return loss(student(mixed), *targets)

        return student, fit_network(student, compute_terms, steps)

    _, (first, last) = train_student(mixing, 1, 40)
    assert last["dice_noncontrast"] < first["dice_noncontrast"] / 2
    baseline, repeated, *ablated = (
        train_student(*variant, 3)[0]
        for variant in ((mixing, 1), (mixing, 1), (mixing, 0), (unmixed, 1))
    )
    assert not have_different_weights(baseline, repeated)
    assert all(have_different_weights(baseline, item) for item in ablated)


def test_the_cycle_term_is_what_cdd_gan_adds_to_dr_gan():
    batch = make_slice_batch() | {"identity": torch.arange(4).repeat(2)}
    cycle_errors = {}
    for weight in (5, 0):
        settings = DOMAIN_SETTINGS | {"cycle_weight": weight, "discriminator#identities": 4}
        network, loss = build_components(GENERATOR, [], settings, "network", "loss")
        torch.nn.init.normal_(network.generator.decoder.change.weight, std=0.05)
        state = SimpleNamespace(device=torch.device("cpu"), iteration=1)
        trainer = SimpleNamespace(
            network=network, losses=loss, noise=0.3, interval=1, state=state, mixed_precision=False
        )
        first, last = fit_network(
            network, partial(GanTrainer._compute_loss_terms, trainer, batch), 60, 0.002
        )
        assert last["loss"] < first["loss"]
        assert ("cycle" in last) == bool(weight)
        translated = network.generator(batch["image"], 1 - batch["domain"])
        cycle_errors[weight] = (
            (network.generator(translated, batch["domain"]) - batch["image"]).abs().mean()
        )
    assert cycle_errors[5] < cycle_errors[0]
