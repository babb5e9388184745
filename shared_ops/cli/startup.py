"""Shorten the import of MONAI. This affects the whole process, so only `main.run` uses it.

The savings in the comments are CPU time, measured with MONAI 1.6.2 and torch 2.13. With all of
them, the imports of `shiftseg abdomen` take 4 s.
"""

import gc
import importlib
import sys
from types import SimpleNamespace
from typing import Any

# MONAI imports these optional packages if they are installed. Hiding them saves 3 s.
HIDDEN_PACKAGES = (
    "huggingface_hub",
    "itk",
    "jsonschema",
    "matplotlib",
    "mlflow",
    "pandas",
    "pydicom",
    "requests",
    "scipy.signal",
    "sklearn",
    "torchvision",
)


def prepare_process(needs_monai: bool) -> None:
    """Import MONAI without its optional packages, or only torch if `needs_monai` is false.

    The packages remain importable afterwards, but the MONAI classes that depend on them, such as
    `ITKReader`, `PydicomReader` and `MLFlowHandler`, are unavailable in this process.
    """
    module_stubs: dict[str, Any] = dict.fromkeys(HIDDEN_PACKAGES)
    # Ignite imports this class only for an isinstance check in `Checkpoint`. A stub saves 1.3 s.
    module_stubs["torch.distributed.optim"] = SimpleNamespace(
        ZeroRedundancyOptimizer=SimpleNamespace
    )
    # Garbage collection during the import would take 0.4 s.
    gc.disable()
    sys.modules.update(module_stubs)
    try:
        importlib.import_module("monai.bundle" if needs_monai else "torch")
    finally:
        for name in module_stubs:
            del sys.modules[name]
        gc.freeze()
        gc.enable()
