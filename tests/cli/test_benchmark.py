import sys

import pytest
import torch

from shared_ops.baselines import layouts
from shared_ops.cli.main import build_parser, main
from shared_ops.images.geometry import make_ras_grid
from shared_ops.inputs.scans import find_scans
from shared_ops.io.reader import read_volume
from shared_ops.runtime.device import FLOAT32_VARIABLE
from shared_ops.utils.errors import UsageError
from shared_ops.workflows.benchmarks import abdomen, context, interfaces, run, timing
from tests.helpers import REAL_DATA, needs_real_data


def test_the_peers_have_the_published_size_and_windows():
    for layout, published in ((layouts.FAST, 16.6e6), (layouts.FINE, 31.2e6)):
        with torch.device("meta"):
            parameters = sum(p.numel() for p in layout.build_network().parameters())
        assert parameters == pytest.approx(published, rel=0.005)
    timing_scan = make_ras_grid((512, 512, 93), (0.926, 0.926, 5))
    assert (layouts.FAST.count_windows(timing_scan), layouts.FINE.count_windows(timing_scan)) == (
        8,
        27,
    )
    assert layouts.FAST.count_windows(make_ras_grid((100, 100, 210), (3, 3, 3))) == 3


def test_the_command_reports_shiftseg_and_the_baseline(dataset, capsys, monkeypatch):
    monkeypatch.setattr(layouts, "FAST", layouts.NnUnetLayout(3, (32, 32, 32), (8, 8, 8), 2))
    monkeypatch.setattr(abdomen, "SCALE_FACTOR", 2)
    assert main(["benchmark", str(dataset / "image0.nii.gz"), "--repeats", "1"]) == 0
    text = capsys.readouterr().out
    for part in ("4 windows", "the baseline", "each further scan", " GB", "imports", "segment"):
        assert part in text


def test_run_timed_reports_memory_import_time_and_failure():
    code = "import decimal; buffer = b'x' * 100_000_000; print('done')"
    cost, output_words = timing.run_timed("task", "", [*timing.PYTHON, "-c", code])
    idle_cost, _ = timing.run_timed("task", "", [*timing.PYTHON, "-c", "import decimal"])
    assert output_words == ["done"]
    assert cost.peak_gb - idle_cost.peak_gb == pytest.approx(0.1, rel=0.1)
    assert 0 < cost.seconds_without_imports < cost.seconds
    with pytest.raises(UsageError, match=r"task failed with exit status 1: test error$"):
        timing.run_timed("task", "", [*timing.PYTHON, "-c", "exit('test error')"])


def test_bfloat16_can_be_disabled():
    code = "import torch; torch.cpu.get_capabilities = lambda: {'avx512_bf16': True}\n"
    code += "import shared_ops.runtime.device as r; print(r.get_fastest_dtype(torch.device('cpu')))"
    _, output_words = timing.run_timed(
        "task", "", [sys.executable, "-c", code], None, {FLOAT32_VARIABLE: "1"}
    )
    assert output_words == ["torch.float32"]


def test_the_scale_benchmark_generates_inputs_of_the_stated_sizes(small, monkeypatch):
    def describe_scans(_, size, scans):
        volumes = [read_volume(item["image"]) for item in find_scans(scans, scans)]
        grid = volumes[0].grid
        return (
            len(volumes),
            grid.shape[2],
            round(grid.shape[2] * grid.spacing[2]),
            bool(volumes[0].series),
        )

    monkeypatch.setattr(context.BenchmarkContext, "time_abdomen", describe_scans)
    assert [description for _, description in run.benchmark(small.path, ["scale"])] == [
        (1, 32, 96, False),
        (1, 320, 96, False),
        (1, 320, 1800, False),
        (10, 32, 96, False),
        (10, 32, 96, True),
        (100, 32, 96, False),
    ]


def test_each_interface_is_compared_with_the_median_of_the_command(small, monkeypatch):
    seconds = iter([9, 4, 4, 2, 5, 1, 1, 6, 1, 10, 10, 10])

    def fake_run_timed(name, size, *_):
        return timing.Cost(name, size, next(seconds)), []

    for module in (context, interfaces):
        monkeypatch.setattr(module, "run_timed", fake_run_timed)
    rows = [(cost.seconds, cost.note[:4]) for _, cost in run.benchmark(small.path, ["interfaces"])]
    assert rows[:3] == [(2, ""), (5, "2.50"), (1, "0.50")]
    assert len(rows) == 6


@needs_real_data
def test_every_command_is_benchmarked_with_valid_arguments(small, monkeypatch):
    def parse_command(name, size, command, *_):
        return build_parser().parse_args(list(map(str, command[5:]))).command, []

    monkeypatch.setattr(context, "run_timed", parse_command)
    head = next((REAL_DATA / "oasis/brains").rglob("images/*.nii.gz"))
    timed_commands = {command for _, command in run.benchmark(small.path, ["commands"], head)}
    (commands,) = build_parser()._subparsers._group_actions
    assert set(commands.choices) - timed_commands == {"abdomen", "segment", "benchmark"}
