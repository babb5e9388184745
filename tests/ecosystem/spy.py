"""`python -m monai.bundle`, but each rank records its cases, weights and checkpoint saves."""

import os
import runpy
from collections import defaultdict

import torch

from shared_ops.datasets.cache import CachedCaseDataset
from shared_ops.engines import PatchTrainer
from shared_ops.handlers import checkpoint

recording = {"cases": defaultdict(list), "saves": 0}
original_run = PatchTrainer.run
original_getitem = CachedCaseDataset.__getitem__
original_save = checkpoint.save_atomically


def run_and_record(trainer):
    def record_case(cases, index):
        recording["cases"][trainer.state.epoch].append(index)
        return original_getitem(cases, index)

    CachedCaseDataset.__getitem__ = record_case
    recording["start"] = {key: value.clone() for key, value in trainer.network.named_parameters()}
    original_run(trainer)
    recording.update(cases=dict(recording["cases"]), weights=trainer.network.state_dict())
    torch.save(recording, f"rank{os.environ['RANK']}.pt")


def record_save(*arguments):
    recording["saves"] += 1
    original_save(*arguments)


if __name__ == "__main__":
    PatchTrainer.run = run_and_record
    checkpoint.save_atomically = record_save
    runpy.run_module("monai.bundle", run_name="__main__")
