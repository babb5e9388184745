"""Write the predictions of the image translation and domain classification bundles."""

from collections.abc import Collection, Mapping, Sequence
from operator import itemgetter
from pathlib import Path

import numpy as np

from shared_ops import ranks
from shared_ops.inferers.translation import TranslationInferer
from shared_ops.io import layout
from shared_ops.io.nifti import write_volume
from shared_ops.io.tables import check_replaceable, write_table
from shared_ops.outputs.writer import Writer
from shared_ops.utils.image_errors import ImageError
from shared_ops.utils.types import DataDict
from shared_ops.visualization.colours import sanitize_name

DOMAINS_FILE = "domains.csv"


class TranslationWriter(Writer):
    """Writes `output_dir/<name>_as_<domain>.nii.gz`; never overwrites a file."""

    def __init__(self, output_dir: str | Path, inferer: TranslationInferer) -> None:
        self.output_dir = Path(str(output_dir))
        self.domain = sanitize_name(str(inferer.into))
        layout.check_writable(self.output_dir)

    def write(self, item: DataDict, seconds: Mapping[str, float]) -> Path:
        path = self.output_dir / f"{item['name']}_as_{self.domain}.nii.gz"
        if path.exists():
            raise ImageError(item["scan"].path, f"{path} exists; choose another output_dir")
        with layout.atomic_directory(self.output_dir, self.output_dir) as staging_directory:
            write_volume(item["pred"][0].numpy(), item["scan"], staging_directory / path.name)
        return path


class DomainWriter(Writer):
    """Writes `DOMAINS_FILE`, with one row per scan and domain and its probability."""

    def __init__(self, output_dir: str | Path, domains: Sequence[str]) -> None:
        self.path = Path(str(output_dir), DOMAINS_FILE)
        self.domains = domains
        self.columns = ("scan", "domain", "probability", "is_likeliest")
        self.rows: list[dict[str, object]] = []
        layout.check_writable(self.path.parent)
        check_replaceable(self.path, self.columns)

    def write(self, item: DataDict, seconds: Mapping[str, float]) -> Path:
        probabilities = item["pred"].mean(0).numpy()
        for index, domain in enumerate(self.domains):
            cells = (
                item["name"],
                domain,
                round(float(probabilities[index]), 4),
                index == np.argmax(probabilities),
            )
            self.rows.append(dict(zip(self.columns, cells, strict=True)))
        return self.path

    def finalize_outputs(
        self, scans: Sequence[DataDict], results: Collection[Path], failures: Mapping[Path, str]
    ) -> None:
        rows = [row for rank_rows in ranks.all_gather(self.rows) for row in rank_rows]
        if rows and ranks.is_main_process():
            write_table(self.path, self.columns, sorted(rows, key=itemgetter("scan")))
