"""Run MONAI Label's built-in `BundleInferTask`; a script for the interpreter in .venv-label.

The argument is a JSON list of [bundle directory, scan, output file].
"""

import json
import shutil
import sys
from pathlib import Path
from unittest.mock import MagicMock

# MONAI Label imports these for contours and image dumps. .venv-label does not install them.
UNUSED_MODULES = ("skimage", "skimage.measure", "torchvision", "torchvision.utils")

if __name__ == "__main__":
    # MONAI must be imported first, or it would take the stubs for its optional dependencies.
    import monai  # noqa: F401

    sys.modules |= {name: MagicMock() for name in UNUSED_MODULES}
    from monailabel.tasks.infer.bundle import BundleInferTask

    for bundle_root, scan_path, output_path in json.loads(sys.argv[1]):
        task = BundleInferTask(bundle_root, {})
        extension = "".join(Path(output_path).suffixes)
        request = {"image": scan_path, "device": "cpu", "result_extension": extension}
        result_path, parameters = task(request)
        shutil.move(result_path, output_path)
        Path(f"{output_path}.json").write_text(json.dumps(parameters["label_names"]))
