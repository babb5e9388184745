from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from shared_ops.runtime import device


@pytest.fixture
def tf32_enabled():
    backends = torch.backends.cudnn, torch.backends.cuda.matmul
    previous_flags = [backend.allow_tf32 for backend in backends]
    for backend in backends:
        backend.allow_tf32 = True
    yield
    for backend, flag in zip(backends, previous_flags, strict=True):
        backend.allow_tf32 = flag


@pytest.mark.usefixtures("tf32_enabled")
@pytest.mark.parametrize("configure", [device.choose_device, device.make_autocast_context])
@pytest.mark.parametrize(("switch", "expected"), [("1", False), ("0", True)])
def test_forced_float32_disables_tf32(monkeypatch, configure, switch, expected):
    monkeypatch.setenv(device.FLOAT32_VARIABLE, switch)
    monkeypatch.setattr(device, "get_fastest_dtype", device.get_fastest_dtype.__wrapped__)
    configure(torch.device("cpu"))
    assert torch.backends.cudnn.allow_tf32 is expected
    assert torch.backends.cuda.matmul.allow_tf32 is expected


@pytest.mark.parametrize(("index", "expected"), [(0, torch.bfloat16), (1, torch.float16)])
def test_dtype_depends_on_the_chosen_gpu(monkeypatch, index, expected):
    state = SimpleNamespace(current_index=1 - index)

    @contextmanager
    def select_device(device):
        state.current_index = device.index
        yield

    monkeypatch.delenv(device.FLOAT32_VARIABLE, raising=False)
    monkeypatch.setattr(torch.cuda, "device", select_device)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: state.current_index == 0)
    assert device.get_fastest_dtype.__wrapped__(torch.device("cuda", index)) == expected
