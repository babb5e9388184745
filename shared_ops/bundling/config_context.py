"""What the configs need from the call that runs them."""

import gc
import hashlib
import inspect
import json
import re
import sys
from pathlib import Path
from typing import Any, TypeVar

from ignite.engine import Engine
from monai.bundle import ConfigParser, ConfigWorkflow

from shared_ops import __version__, ranks
from shared_ops.bundling.bundle import add_student_section, read_segment_codes
from shared_ops.bundling.migrations import migrate_config
from shared_ops.bundling.overrides import check_overrides, get_used_settings
from shared_ops.bundling.path_overrides import restore_path_overrides
from shared_ops.io.code_hash import hash_bundle_code
from shared_ops.runtime.device import is_float32_forced, validate_device
from shared_ops.utils.errors import UsageError, find_user_error, get_root_cause
from shared_ops.utils.files import compute_file_hash

Caller = TypeVar("Caller")
# Paths, the device and the scan selection have no effect on a scan's result.
_PATH_IDS = ("bundle_root", "dataset_dir", "output_dir", "weights", "generator_bundle")
_UNHASHED_IDS = (*_PATH_IDS, "datalist", "device", "phase")


def _find_calling_instance(caller_type: type[Caller]) -> Caller:
    """Return the nearest `caller_type` on the stack; MONAI gives a config no reference to it."""
    frame = inspect.currentframe()
    while frame is not None:
        caller = frame.f_locals.get("self")
        if isinstance(caller, caller_type):
            return caller
        frame = frame.f_back
    raise UsageError("bundle_root is not known here; pass it as an override")


def get_bundle_root() -> Path:
    """Return the root of the running bundle, independently of the working directory."""
    return _find_calling_instance(ConfigWorkflow).config_root_path.resolve().parent


def require_own_code() -> None:
    """Raise UsageError if the imported `shared_ops` is another version than the packed one."""
    path = get_bundle_root() / "shared_ops" / "__init__.py"
    packed_version = (
        re.search(r'__version__ = "(.*)"', path.read_text()) if path.is_file() else None
    )
    if packed_version and packed_version[1] != __version__:
        raise UsageError(
            f"{get_bundle_root()}: needs version {packed_version[1]} of shared_ops, but this "
            f"process has loaded version {__version__} from {Path(__file__).parents[1]}; load it "
            "in another process, or pack both bundles with one shiftseg"
        )


def get_running_config() -> dict[str, Any]:
    """Return the running config, with overlays and overrides applied, not instantiated."""
    return _find_calling_instance(ConfigParser).get()


def compute_config_hash(
    bundle_root: str | Path, weights: str | Path, inner: str | None = None
) -> str:
    """Return a hash of the running `evaluator`'s settings, weights and code.

    Args:
        inner: the hash of a nested bundle's weights.
    """
    settings = get_used_settings(get_running_config(), "evaluator")
    hashed_settings = {key: text for key, text in settings.items() if key not in _UNHASHED_IDS}
    hashed_settings |= {"precision": "float32"} if is_float32_forced() else {}
    files = [weights, *sorted(Path(bundle_root, "models").glob("*.bin"))]
    hashed_settings |= {"segment_codes": json.dumps(read_segment_codes(Path(bundle_root)))}
    serialized = json.dumps(
        [hash_bundle_code(), hashed_settings, [*map(compute_file_hash, files)], inner],
        sort_keys=True,
    )
    return hashlib.sha256(serialized.encode()).hexdigest()[:32]


def _find_unknown_argument_error(error: BaseException) -> BaseException | None:
    """Return the root cause of `error` if it is an override that a component does not accept."""
    cause = get_root_cause(error)
    return cause if "unexpected keyword argument" in str(cause) else None


def _replace_config(parser: ConfigParser, config: dict[str, Any]) -> None:
    if config != parser.get():
        parser.set(config)
        parser.parse(reset=True)


def launch(step: str = "", step_from: str = "") -> None:
    """Check the overrides, then evaluate the id `step` and, if it is an engine, run it.

    A format-1 config is migrated in memory, and a `step` in the `student` section adds the overlay
    `student.json`. A user error ends the process with one line, without MONAI's tracebacks.

    Args:
        step_from: an id whose value is the `step`. MONAI would instantiate both branches of a
            conditional reference.
    """
    workflow = _find_calling_instance(ConfigWorkflow)
    parser = workflow.parser
    _replace_config(parser, migrate_config(parser.get()))
    is_command_line = getattr(sys.modules["__main__"], "__package__", None) == "monai.bundle"
    if is_command_line:
        # The process runs nothing else, and a garbage collection of its modules takes over 1 s.
        gc.freeze()
    ranks.join()
    try:
        restore_path_overrides(parser, sys.argv[1:] if is_command_line else [])
        step = step or parser.get_parsed_content(step_from)
        if step.startswith("student"):
            _replace_config(parser, add_student_section(parser.get(), workflow.config_root_path))
        entry_ids = (step, step_from, workflow.init_id, workflow.run_id, workflow.final_id)
        check_overrides(parser.get(), workflow.config_root_path, entry_ids)
        validate_device(parser.get_parsed_content("device", default="cpu"))
        result = parser.get_parsed_content(step)
        if isinstance(result, Engine):
            result.run()
    except Exception as error:
        if cause := find_user_error(error) or _find_unknown_argument_error(error):
            raise SystemExit(f"error: {cause}") from error
        raise
    if ranks.is_main_process() and (failures := getattr(result, "failures", None)):
        raise SystemExit(f"error: {len(failures)} of the scans failed")
