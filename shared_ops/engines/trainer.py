"""The trainer of patch-based networks."""

import math
import time
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

import torch
from ignite.engine import Events
from monai.engines import Trainer
from monai.inferers import Inferer
from torch import Tensor, nn

from shared_ops import ranks
from shared_ops.bundling.overrides import parse_bool
from shared_ops.bundling.weights import load_state_dict_checked
from shared_ops.datasets.loader import PatchLoader
from shared_ops.engines.cuda_graph import WARMUP_STEP_COUNT, GraphedStep, set_capturable
from shared_ops.engines.parallel import average_batch_norm_statistics, wrap_with_ddp
from shared_ops.optimizers.schedules import Schedule
from shared_ops.runtime.device import get_fastest_dtype, make_autocast_context
from shared_ops.runtime.network_optimization import guard_thin_maps
from shared_ops.utils.errors import UsageError

Terms = dict[str, Tensor]


class PatchTrainer(Trainer):
    """Trains until `max_epochs` or `max_minutes`, whichever comes first.

    The schedule follows the nearer of the two limits, so a run that reaches its time limit ends
    at a low learning rate. Each epoch leaves `train_loss` and `learning_rate` in `state.metrics`.
    On one GPU, the step is replayed as a CUDA graph if the loader can sample on the device.

    Args:
        loss_function: takes the logits and the batch's entries other than `image`: a single one
            positionally, as MONAI's losses do, and several as keywords. It may return named
            terms, with their weighted sum as `loss`; each becomes the metric `train_<name>`.
        freeze_norm_after: the progress from which batch norm uses its running statistics. With a
            few patches per batch these differ from a batch's, and the network must adapt to the
            ones that inference uses.
    """

    def __init__(
        self,
        device: str | torch.device,
        max_epochs: int,
        max_minutes: float | None,
        train_data_loader: PatchLoader,
        network: nn.Module,
        inferer: Inferer,
        loss_function: Callable[..., Tensor | dict[str, Tensor]],
        optimizer: torch.optim.Optimizer,
        schedule: Schedule,
        freeze_norm_after: float,
        amp: bool | str,
        train_handlers: Sequence[Any],
    ) -> None:
        sizes = (max_epochs, train_data_loader.steps, train_data_loader.batch_size)
        if not all(isinstance(size, int) and size > 0 for size in sizes):
            raise UsageError(f"epochs, steps_per_epoch and batch_size must be 1 or more: {sizes}")
        if max_minutes is not None and (isinstance(max_minutes, str) or max_minutes <= 0):
            raise UsageError(f"max_minutes must be a positive number, not {max_minutes!r}")
        super().__init__(device, max_epochs, range(train_data_loader.steps), decollate=False)
        self.loader = train_data_loader
        self.network = network
        self.inferer = inferer
        self.loss_function = loss_function
        self.optimizer = optimizer
        self.schedule = schedule
        self.freeze_norm_after = freeze_norm_after
        self.mixed_precision = parse_bool(amp)
        self.max_seconds = 60 * max_minutes if max_minutes else float("inf")
        self.total_steps = max_epochs * len(train_data_loader)
        self._base_rates = [group["lr"] for group in optimizer.param_groups]
        needs_scaling = (
            self.mixed_precision and get_fastest_dtype(self.state.device) == torch.float16
        )
        self._scaler = torch.amp.GradScaler(enabled=needs_scaling)
        if self.mixed_precision and self.state.device.type == "cpu":
            guard_thin_maps(network)
        self._start_time = time.monotonic()
        self._setup_seconds = 0.0
        self._time_fraction = 0.0
        self._losses: list[dict[str, Tensor]] = []
        self.epoch_losses: list[float] = []
        self.add_event_handler(Events.EPOCH_STARTED, self._start_epoch)
        self.add_event_handler(Events.EPOCH_COMPLETED, self._aggregate_epoch_metrics)
        self._register_handlers(train_handlers)

    @property
    def elapsed_seconds(self) -> float:
        """The training time, including validation and the time before a resume."""
        return time.monotonic() - self._start_time

    @property
    def progress(self) -> float:
        return max(self.state.iteration / self.total_steps, self._time_fraction)

    def _synchronize_elapsed_time(self) -> None:
        """Use the time of rank 0 on all ranks, or their learning rates would differ."""
        if math.isfinite(self.max_seconds):
            available_seconds = max(self.max_seconds - self._setup_seconds, 1e-9)
            fraction = 1 - (self.max_seconds - self.elapsed_seconds) / available_seconds
            self._time_fraction = ranks.all_gather(fraction)[0]

    @property
    def exported_network(self) -> nn.Module:
        """The part of the network whose weights go into the bundle."""
        return self.network

    @property
    def is_last_epoch(self) -> bool:
        return bool(self.state.epoch >= self.state.max_epochs)

    def run(self) -> None:  # type: ignore[override]
        self._synchronize_elapsed_time()
        if self.progress >= 1 and self.state.epoch:
            raise UsageError("this run is complete; raise --epochs or --max_minutes to continue")
        self._prepare_step()
        super().run()
        # DDP would keep the process group alive after `ranks.leave`.
        del self._compute_terms
        ranks.wait_for_all_ranks()

    def _prepare_step(self) -> None:
        device = self.state.device
        self._is_graphed = (
            device.type == "cuda"
            and "capturable" in self.optimizer.defaults
            and not self._scaler.is_enabled()
            and self.loader.pack_cases()
        )
        set_capturable(self.optimizer, device if self._is_graphed else None)
        self._compute_terms = wrap_with_ddp(self.network, self._compute_loss_terms)
        self._step: Callable[[], tuple[Terms, Terms]] = self._run_step
        self._is_norm_frozen: bool | None = None

    def create_snapshot(self) -> dict[str, Any]:
        """Return the state that `restore_snapshot` needs to resume after the current epoch."""
        return {
            "network": self.network.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "scaler": self._scaler.state_dict(),
            "epoch": self.state.epoch,
            "seconds": self.elapsed_seconds,
            "epoch_losses": self.epoch_losses,
        }

    def restore_snapshot(self, snapshot: dict[str, Any], source: str) -> None:
        load_state_dict_checked(self.network, snapshot["network"], source)
        self.optimizer.load_state_dict(snapshot["optimizer"])
        if snapshot["scaler"]:
            self._scaler.load_state_dict(snapshot["scaler"])
        self.state.epoch = snapshot["epoch"]
        self.epoch_losses = snapshot["epoch_losses"]
        self.state.iteration = snapshot["epoch"] * len(self.loader)
        self._start_time = time.monotonic() - snapshot["seconds"]

    def _start_epoch(self) -> None:
        self.loader.set_epoch(self.state.epoch)
        self.state.metrics = {}
        self.state.previews = {}
        self._losses = []
        self.network.train()
        self._synchronize_elapsed_time()
        is_norm_frozen = self.progress >= self.freeze_norm_after
        if self._is_graphed and is_norm_frozen != self._is_norm_frozen:
            self._step = GraphedStep(self._run_step, self.state.device)
        self._is_norm_frozen = is_norm_frozen
        if is_norm_frozen:
            for module in self.network.modules():
                if isinstance(module, nn.BatchNorm2d | nn.BatchNorm3d):
                    module.eval()

    def _iteration(self, engine: Any, batchdata: Any) -> Terms:
        progress = max((self.state.iteration - 1) / self.total_steps, self._time_fraction)
        factor = self.schedule(min(progress, 1.0), self.state.epoch)
        for group, base_rate in zip(self.optimizer.param_groups, self._base_rates, strict=True):
            if self._is_graphed:
                group["lr"].fill_(base_rate * factor)
            else:
                group["lr"] = base_rate * factor
        self.state.batch, terms = self._step()
        if self._is_graphed and self.state.iteration <= WARMUP_STEP_COUNT + 1:
            # cuDNN's autotuning and the capture must not use up the schedule's warm-up.
            self._setup_seconds = self.elapsed_seconds
        # Kept on the device: reading it here would make every step wait for the GPU.
        self._losses.append({name: term.clone() for name, term in terms.items()})
        self._synchronize_elapsed_time()
        if self._time_fraction >= 1:
            self.state.max_epochs = self.state.epoch
            self.terminate_epoch()
        return self._losses[-1]

    def _run_step(self) -> tuple[Terms, Terms]:
        """Train on one new batch; return it and the loss terms."""
        batch = self.loader.sample_batch()
        terms = self._compute_terms(batch)
        self.optimizer.zero_grad()
        self._scaler.scale(terms["loss"]).backward()
        self._scaler.step(self.optimizer)
        self._scaler.update()
        return batch, {name: term.detach() for name, term in terms.items()}

    def _compute_loss_terms(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        with make_autocast_context(self.state.device, self.mixed_precision):
            logits = self.inferer(batch["image"], self.network)
        targets = {key: value for key, value in batch.items() if key != "image"}
        if len(targets) == 1:
            loss = self.loss_function(logits.float(), *targets.values())
        else:
            loss = self.loss_function(logits.float(), **targets)
        return loss if isinstance(loss, dict) else {"loss": loss}

    def _aggregate_epoch_metrics(self) -> None:
        means = {
            f"train_{name}": torch.stack([terms[name] for terms in self._losses if name in terms])
            .mean()
            .item()
            for name in dict.fromkeys(name for terms in self._losses for name in terms)
        }
        means_by_rank = ranks.all_gather(means)
        means = {name: fmean(rank_means[name] for rank_means in means_by_rank) for name in means}
        average_batch_norm_statistics(self.network)
        if not math.isfinite(loss := means["train_loss"]):
            raise UsageError(f"the loss is {loss} in epoch {self.state.epoch}; lower learning_rate")
        self.epoch_losses.append(loss)
        self.state.metrics |= means | {"learning_rate": float(self.optimizer.param_groups[0]["lr"])}
