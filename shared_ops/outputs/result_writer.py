"""Write each scan's result directory: masks, preview and report."""

import shutil
import sys
import time
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import monai
import torch
from nibabel.orientations import aff2axcodes
from tqdm import tqdm

from shared_ops import __version__, ranks
from shared_ops.bundling.bundle import read_config, read_segment_codes
from shared_ops.images.label_ids import remap_labels
from shared_ops.io import layout
from shared_ops.io.code_hash import hash_bundle_code
from shared_ops.io.pseudonyms import redact_strings
from shared_ops.outputs.cohort_tables import check_cohort_files, record_run
from shared_ops.outputs.mask_writer import MaskWriter
from shared_ops.outputs.remeasurement import remeasure_scan
from shared_ops.outputs.result_ownership import (
    compute_voxel_checksum,
    is_edited,
    is_result_complete,
    list_replaceable_files,
)
from shared_ops.outputs.scan_measurements import ScanMeasurements, get_ct_window, load_measurement
from shared_ops.outputs.writer import Writer
from shared_ops.quality_control.status import Evidence
from shared_ops.runtime.device import get_fastest_dtype
from shared_ops.transforms.scan_item import ScanItem
from shared_ops.utils.files import compute_file_hash
from shared_ops.utils.types import DataDict


def _get_model_evidence(item: ScanItem, label: int) -> Evidence:
    """Read the optional keys `cut_off`, `outside_scan` and `review_reasons` of postprocessing."""
    return Evidence(
        label in item.get("cut_off", ()),
        label in item.get("outside_scan", ()),
        tuple(item.get("review_reasons", {}).get(label, ())),
    )


class ResultWriter(Writer):
    """Writes into `output_dir`, which is created with the first result.

    Args:
        window: the HU range of a CT's preview; other modalities are scaled by their intensities.
        weights, spacing, device: only recorded in the report.
        measurements: the task's checks and measurements, in order; see `load_measurement`.
        config_hash: of all settings, weights and code. A result with the same hash and input is
            reused; with None, every scan is segmented again.
    """

    def __init__(
        self,
        output_dir: str | Path,
        bundle_root: str | Path,
        weights: str | Path,
        labels: Sequence[str],
        modality: str,
        window: Sequence[float] | None,
        spacing: Sequence[float],
        device: str | torch.device,
        measurements: Sequence[str],
        config_hash: str | None = None,
        masks: MaskWriter | None = None,
    ) -> None:
        self.output_dir = Path(str(output_dir))
        self.config_hash = config_hash
        self.measurements = [load_measurement(name) for name in measurements]
        self.masks = masks or MaskWriter(labels)
        layout.check_writable(self.output_dir)
        check_cohort_files(self.output_dir)
        self._stale_directories = list(self.output_dir.glob(f"{layout.SCRATCH_PREFIX}*/"))
        metadata = read_config(Path(bundle_root), "metadata")
        self.segment_codes = read_segment_codes(Path(bundle_root))
        self.shared_fields: dict[str, Any] = {
            "segment_codes": self.segment_codes,
            "measured_code_sha256": hash_bundle_code(),
            "versions": {
                "shiftseg": __version__,
                "bundle": f"{metadata['name']} {metadata['version']}",
                "weights_sha256": compute_file_hash(weights),
                "monai": monai.__version__,
                "torch": torch.__version__,
            },
            "settings": {
                "modality": modality,
                "window": window,
                "spacing": spacing,
                "measurements": list(measurements),
                "device": str(device),
                "precision": str(get_fastest_dtype(torch.device(device))).removeprefix("torch."),
            },
        }

    def _get_source_fields(self, item: DataDict) -> dict[str, Any]:
        return {"source": item["source"], "stamp": item["stamp"], "recipe": self.config_hash}

    def find_existing_result(self, item: DataDict) -> Path | None:
        directory = self.output_dir / item["name"]
        report = layout.read_report(directory) or {}
        mask_path = directory / layout.get_mask_filename(item["name"])
        is_current = self.config_hash and self._get_source_fields(item).items() <= report.items()
        if not (is_current and is_result_complete(directory, report)):
            is_same_scan = report.get("stamp") == item["stamp"]
            if not (is_same_scan and mask_path.exists() and is_edited(mask_path, report)):
                # Raises before inference if the result would overwrite a user's file.
                list_replaceable_files(directory, item["image"])
                return None
            tqdm.write(f"warning: {mask_path}: was edited, so it is not replaced", file=sys.stderr)
        remeasure_scan(directory, report)
        return directory

    def write(self, item: DataDict, seconds: Mapping[str, float]) -> Path:
        """Write one scan's result directory atomically, and return its path."""
        start_time = time.perf_counter()
        name = item["name"]
        scan = item["scan"]
        labels = item["pred"][0].numpy()
        output_ids = self.masks.get_output_ids(item["labels"])
        for warning in scan.warnings:
            tqdm.write(f"warning: {scan.path}: {warning}", file=sys.stderr)
        names = dict(enumerate(item["labels"], start=1))
        result = ScanMeasurements(
            scan,
            labels,
            names,
            get_ct_window(self.shared_fields["settings"]),
            self.measurements,
            item.get("scanned"),
            item["quality"],
            item.get("flags", ()),
            item.get("has_both_sides", False),
        )
        for label in names:
            result.evidence[label] |= _get_model_evidence(cast(ScanItem, item), label)
        evidence = result.serialize_evidence(output_ids)
        result.finalize_rows(output_ids)
        for row in result.rows:
            row["label"] = output_ids[row["label"]]
        if list(output_ids.values()) != list(names):
            labels = remap_labels(labels, output_ids)
        item = item | {"maps": {new: item["maps"].get(old) for old, new in output_ids.items()}}
        directory = self.output_dir / name
        with layout.atomic_directory(directory, self.output_dir) as staging_directory:
            written_names = {new: names[old] for old, new in output_ids.items()}
            export_warnings = self.masks.write(
                item, labels, written_names, staging_directory, self.segment_codes
            )
            result.save_preview(labels, name, staging_directory / layout.PREVIEW_FILE)
            paths = sorted(staging_directory.iterdir())
            files = {path.name: compute_file_hash(path) for path in paths}
            write_seconds = time.perf_counter() - start_time
            notes = [*scan.warnings, *item.get("flags", ()), *export_warnings]
            report = self._build_report(item, {**seconds, "write": write_seconds})
            report |= result.get_report_fields(notes) | {"evidence": evidence, "files": files}
            for key in ("flags", "structures", "evidence"):
                report[key] = redact_strings(report[key], item["redactions"])
            report["measured"] = files[layout.get_mask_filename(name)]
            layout.write_report(staging_directory, report)
            filenames = [*files, layout.REPORT_FILE]
            for path in list_replaceable_files(directory, item["image"], filenames):
                path.unlink()
        return directory

    def _build_report(self, item: DataDict, seconds: dict[str, float]) -> layout.Report:
        grid = item["scan"].grid
        return {
            "report_format": layout.REPORT_FORMAT,
            "scan": item["name"],
            **self._get_source_fields(item),
            "identity": item["identity"],
            "chosen_as": item["reason"],
            "voxel_checksum": compute_voxel_checksum(item["scan"]),
            "shape": grid.shape,
            "spacing_mm": grid.spacing.round(4).tolist(),
            "orientation": "".join(aff2axcodes(grid.affine)),
            "scanned_box": [[side.start, side.stop] for side in item.get("scanned", ())],
            **item.get("intracranial", {}),
            **self.shared_fields,
            "seconds": {stage: round(value, 3) for stage, value in seconds.items()},
        }

    def finalize_outputs(
        self, scans: Sequence[DataDict], results: Collection[Path], failures: Mapping[Path, str]
    ) -> None:
        if not ranks.is_main_process():
            return
        # Those of a concurrent run are gone by now, so the rest are from a killed run.
        for directory in self._stale_directories:
            shutil.rmtree(directory, ignore_errors=True)
        weights_sha256 = self.shared_fields["versions"]["weights_sha256"]
        record_run(self.output_dir, scans, results, failures, weights_sha256)
