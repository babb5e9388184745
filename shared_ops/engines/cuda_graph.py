"""Replay a training step as a CUDA graph, which removes the host's cost of launching kernels."""

import sys
from collections.abc import Callable
from typing import Generic, TypeVar

import torch

Result = TypeVar("Result")
# cuDNN's autotuning and the optimiser's first allocations must precede the capture.
WARMUP_STEP_COUNT = 3


def set_capturable(optimizer: torch.optim.Optimizer, device: torch.device | None) -> None:
    """Keep the learning rates and step counts of `optimizer` on `device`; with None, on the host.

    A checkpoint stores this setting, and may be resumed on another device type.
    """
    for group in optimizer.param_groups:
        learning_rate = float(group["lr"])
        group["lr"] = torch.tensor(learning_rate, device=device) if device else learning_rate
        if "capturable" in group:
            group["capturable"] = device is not None
    for state in optimizer.state.values():
        if "step" in state:
            state["step"] = state["step"].to(device or "cpu")


class GraphedStep(Generic[Result]):
    """Calls `run_step` a few times on `device`, then captures it and replays the graph.

    A replay overwrites the tensors that the previous call returned. If the capture fails, a
    warning is printed and `run_step` is called eagerly from then on.
    """

    def __init__(self, run_step: Callable[[], Result], device: torch.device) -> None:
        self.run_step = run_step
        self.device = device
        self.stream = torch.cuda.Stream(device)
        self.call_count = 0
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self) -> Result:
        self.call_count += 1
        with torch.cuda.device(self.device):
            if self.call_count <= WARMUP_STEP_COUNT:
                return self._run_warmup_step()
            if self.call_count == WARMUP_STEP_COUNT + 1:
                self._capture()
            if self.graph is None:
                return self.run_step()
            self.graph.replay()
        return self._result

    def _run_warmup_step(self) -> Result:
        self.stream.wait_stream(torch.cuda.current_stream())
        # Only here: validation has a new shape for each organ, and would tune each of them.
        was_tuning = torch.backends.cudnn.benchmark
        torch.backends.cudnn.benchmark = True
        try:
            with torch.cuda.stream(self.stream):
                return self.run_step()
        finally:
            torch.backends.cudnn.benchmark = was_tuning
            torch.cuda.current_stream().wait_stream(self.stream)

    def _capture(self) -> None:
        graph = torch.cuda.CUDAGraph()
        previous_stream = torch.cuda.current_stream()
        generator = torch.cuda.default_generators[torch.cuda.current_device()]
        generator_state = generator.clone_state()
        try:
            with torch.cuda.graph(graph, stream=self.stream):
                self._result = self.run_step()
        except RuntimeError as error:
            # A failed capture leaves its stream current, and the generator in capture mode.
            torch.cuda.set_stream(previous_stream)
            generator.graphsafe_set_state(generator_state)
            cause = str(error.__context__ or error).splitlines()[0]
            print(
                f"warning: CUDA graph capture failed, so steps run eagerly: {cause}",
                file=sys.stderr,
            )
        else:
            self.graph = graph
