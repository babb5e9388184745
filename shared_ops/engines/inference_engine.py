"""The engine that segments a list of scans."""

import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from threading import Semaphore
from typing import Any, cast

import torch
from ignite.engine import Events
from monai.data import Dataset
from monai.engines import Evaluator
from monai.inferers import Inferer
from torch import nn
from tqdm import tqdm

from shared_ops import ranks
from shared_ops.bundling.overrides import parse_bool
from shared_ops.inferers.scans import Step, add_prediction
from shared_ops.inputs.series_selection import describe_series, format_cause
from shared_ops.io.reader import get_source_signature
from shared_ops.outputs.result_names import find_free_name
from shared_ops.outputs.result_ownership import NameTakenError
from shared_ops.outputs.writer import Writer
from shared_ops.utils.errors import UsageError, find_user_error, get_root_cause
from shared_ops.utils.image_errors import ImageError
from shared_ops.utils.types import DataDict

_STAGES = ("read", "segment", "write")


def _describe_rejections(entry: DataDict) -> list[str]:
    return [
        f"{describe_series(series)} of its study was refused: {cause}"
        for series, cause in entry["rejected"]
    ]


class InferenceEngine(Evaluator):
    """Segments and writes each scan. A scan's error is printed, and the run continues.

    Reading, inference and writing overlap between scans. If a series is rejected, the next one of
    its study replaces its entry in `dataset.data`. Under torchrun, scans are sharded by rank.

    Args:
        workers: on a CPU, the maximum number of concurrent scans, which divide its threads.
            Much of the work on a small scan is single-threaded.
        situs_inversus: see `add_prediction`.

    Attributes:
        results, failures, skipped: by input path, the result's path, the error message, or the
            reason why the options exclude the scan.
        kept: the keys of `results` that were reused from an earlier run.
    """

    def __init__(
        self,
        device: str | torch.device,
        dataset: Dataset,
        network: nn.Module,
        inferer: Inferer,
        postprocessing: Step,
        writer: Writer,
        workers: int = 1,
        situs_inversus: bool | str = False,
    ) -> None:
        self.entries = cast(list[DataDict], dataset.data)
        self.skipped = {
            Path(entry["image"]): entry["skipped"] for entry in self.entries if "skipped" in entry
        }
        indices = [index for index, entry in enumerate(self.entries) if "skipped" not in entry]
        self.local_indices = indices[ranks.get_rank() :: ranks.get_world_size()]
        super().__init__(device, self.local_indices, decollate=False)
        # Ignite would repeat each error that ends the run.
        self.logger.disabled = True
        self.dataset = dataset
        self.network = network
        self.inferer = inferer
        self.postprocessing = postprocessing
        self.writer = writer
        self.situs_inversus = parse_bool(situs_inversus)
        is_cpu = self.state.device.type == "cpu"
        self.workers = (
            min(workers, len(self.local_indices) or 1, torch.get_num_threads()) if is_cpu else 1
        )
        self._stage_semaphores = {stage: Semaphore(self.workers) for stage in _STAGES}
        self.results: dict[Path, Path] = {}
        self.failures: dict[Path, str] = {}
        self.kept: set[Path] = set()

    def run(self, global_epoch: int = 1) -> None:  # type: ignore[override]
        disable_progress = None if len(self.local_indices) > 1 and ranks.is_main_process() else True
        with (
            tqdm(total=len(self.local_indices), unit="scan", disable=disable_progress) as bar,
            self.add_event_handler(Events.ITERATION_COMPLETED, lambda: bar.update()),
        ):
            try:
                with self._submit_jobs() as self._wait_for_result:
                    if self.local_indices:
                        super().run(global_epoch)
            except BaseException:
                if ranks.get_world_size() == 1:
                    self.writer.finalize_outputs(self.dataset.data, self.results, self.failures)
                raise
        local_entries = {index: self.entries[index] for index in self.local_indices}
        local_state = (self.results, self.failures, self.kept, local_entries)
        for results, failures, kept, entries in ranks.all_gather(local_state):
            for index, entry in entries.items():
                self.entries[index] = entry
            self.results |= results
            self.failures |= failures
            self.kept |= kept
        self.writer.finalize_outputs(self.dataset.data, self.results, self.failures)
        ranks.wait_for_all_ranks()

    @contextmanager
    def _submit_jobs(self) -> Iterator[Callable[[int], Path]]:
        if len(self.local_indices) < 2:
            yield self._process_scan
            return
        thread_count = torch.get_num_threads()
        # A scan keeps its thread through all stages, so this also limits the scans in memory.
        pool_size = self.workers + len(_STAGES) - 1
        pool = ThreadPoolExecutor(
            pool_size, initializer=torch.set_num_threads, initargs=(thread_count // self.workers,)
        )
        try:
            jobs = {index: pool.submit(self._process_scan, index) for index in self.local_indices}
            yield lambda index: jobs.pop(index).result()
        finally:
            pool.shutdown(cancel_futures=True)
            torch.set_num_threads(thread_count)

    def _iteration(self, engine: Any, batchdata: Any) -> dict[str, Any]:
        try:
            result = self._wait_for_result(batchdata)
        except Exception as error:
            cause = find_user_error(error)
            # A wrong setting or a full disk would fail every other scan too.
            if isinstance(cause, UsageError | OSError):
                raise
            path = Path(self.entries[batchdata]["image"])
            if not isinstance(cause, ImageError):
                cause = ImageError(path, str(cause or f"failed with {get_root_cause(error)!r}"))
            self.failures[path] = str(cause)
            tqdm.write(f"error: {cause}", file=sys.stderr)
        else:
            entry = self.entries[batchdata]
            self.results[Path(entry["image"])] = result
            for warning in _describe_rejections(entry):
                tqdm.write(f"warning: {Path(entry['image'])}: {warning}", file=sys.stderr)
        return {}

    def _process_scan(self, index: int) -> Path:
        """Return the result of the first series of the entry `index` that is not rejected."""
        selected_entry = self.entries[index]
        if "refused" in selected_entry:
            raise ImageError(Path(selected_entry["image"]), selected_entry["refused"])
        rejections: list[tuple[Any, str]] = []
        for candidate in (selected_entry, *selected_entry["alternatives"]):
            entry: DataDict = candidate | {"rejected": [*selected_entry["rejected"], *rejections]}
            self.entries[index] = entry
            seconds: dict[str, float] = {}
            # Before reading, so that a file that changes meanwhile is segmented again.
            entry["stamp"] = get_source_signature(entry["image"])
            if existing_result := self.writer.find_existing_result(entry):
                self.kept.add(Path(entry["image"]))
                return existing_result
            try:
                item = self._segment_entry(index, seconds)
            except (ImageError, RuntimeError) as error:
                cause = find_user_error(error)
                if not (selected_entry["alternatives"] and isinstance(cause, ImageError)):
                    raise
                rejections.append((entry["image"], format_cause(cause, entry["image"])))
                continue
            with self._lock_stage("write", seconds):
                return self._write_result(item, entry, seconds)
        self.entries[index] = selected_entry
        causes = "; ".join(f"{describe_series(series)}: {cause}" for series, cause in rejections)
        raise ImageError(
            Path(selected_entry["image"]), f"its study has no series to use ({causes})"
        )

    def _segment_entry(self, index: int, seconds: dict[str, float]) -> DataDict:
        entry = self.entries[index]
        with self._lock_stage("read", seconds):
            item = self.dataset[index]
        with self._lock_stage("segment", seconds):
            item = add_prediction(item, self.inferer, self.network, self.situs_inversus)
            item = self.postprocessing(item)
            flags = [*item.get("flags", ()), *_describe_rejections(entry)]
            return item | {"pred": item["pred"].cpu(), "image": entry["image"], "flags": flags}

    def _write_result(self, item: DataDict, entry: DataDict, seconds: dict[str, float]) -> Path:
        try:
            return self.writer.write(item, seconds)
        except NameTakenError as error:
            used_names = [other["name"] for other in self.entries]
            entry["name"] = find_free_name(entry, error.directory.parent, used_names)
            return self.writer.write(item | {"name": entry["name"]}, seconds)

    @contextmanager
    def _lock_stage(self, stage: str, seconds: dict[str, float]) -> Iterator[None]:
        with self._stage_semaphores[stage]:
            start_time = time.perf_counter()
            yield
            seconds[stage] = time.perf_counter() - start_time
