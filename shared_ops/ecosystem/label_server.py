"""Serve bundles with MONAI Label on 127.0.0.1. `make label` runs this in .venv-label."""

import argparse
import json
import os
import sys
from pathlib import Path

from shared_ops.bundling import Bundle, shipped
from shared_ops.datasets.labelled_dataset import read_labelled_dataset
from shared_ops.utils.errors import UsageError

_HOST = "127.0.0.1"
_MAIN_SOURCE = "from shared_ops.ecosystem.label_app import App\n"


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", help="a directory of scans, or the URL of a DICOMweb server")
    parser.add_argument(
        "--home", type=Path, default=Path("label"), help="directory for logs and models"
    )
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--device", default="auto")
    parser.add_argument(
        "--bundle", type=Path, action="append", default=[], help="an additional bundle or zip"
    )
    parser.add_argument(
        "--validation",
        nargs=2,
        action="append",
        default=[],
        metavar=("MODEL", "DATA"),
        help="a dataset on whose validation cases fine-tuning must not degrade MODEL",
    )
    return parser.parse_args()


def start_server(arguments: argparse.Namespace) -> None:
    """Replace this process with the server. A `--bundle` overrides a shipped one of its name."""
    # Slicer runs the first model that has the first label on each new scan.
    roots = dict.fromkeys([shipped.ABDOMEN, *shipped.ALL, *arguments.bundle])
    bundles = {
        bundle.inherited_metadata["name"]: str(bundle.root.resolve())
        for bundle in map(Bundle, roots)
    }
    for model, dataset_directory in arguments.validation:
        if (
            model not in bundles
            or not (dataset := read_labelled_dataset(Path(dataset_directory))).validation
        ):
            raise UsageError(
                f"--validation {model} {dataset_directory}: MODEL must be one of "
                f"{', '.join(bundles)}, and DATA must have validation cases"
            )
        if not dataset.names.items() <= Bundle(bundles[model]).names.items():
            raise UsageError(
                f"{dataset_directory}: its labels {dataset.names} are not those of {model}"
            )
    main_path = arguments.home / "main.py"
    if main_path.exists() and main_path.read_text() != _MAIN_SOURCE:
        raise UsageError(f"{main_path}: would be replaced; choose another --home")
    main_path.parent.mkdir(parents=True, exist_ok=True)
    main_path.write_text(_MAIN_SOURCE)
    options = {"bundles": [*bundles.values()], "device": arguments.device}
    options["validation"] = arguments.validation
    command = [sys.executable, "-m", "monailabel.main", "start_server", "--host", _HOST]
    command += [
        f"--port={arguments.port}",
        f"--app={arguments.home}",
        f"--studies={arguments.studies}",
    ]
    command += ["--uvicorn_app=shared_ops.ecosystem.label_http:app"]
    os.execv(sys.executable, [*command, "--conf", "shiftseg", json.dumps(options)])


if __name__ == "__main__":
    try:
        start_server(_parse_arguments())
    except UsageError as error:
        sys.exit(f"error: {error}")
