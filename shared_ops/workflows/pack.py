"""Pack bundles as zips that run without shiftseg."""

import io
import json
import re
from collections.abc import Sequence
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

from shared_ops.bundling import Bundle, shipped
from shared_ops.bundling.bundle import NAMED_WEIGHTS, read_config
from shared_ops.bundling.generator import GENERATOR_DIRECTORY
from shared_ops.bundling.migrations import BUNDLE_FORMAT
from shared_ops.bundling.unpacking import CHECKSUM_SUFFIX
from shared_ops.io import layout
from shared_ops.io.code_hash import list_bundle_code
from shared_ops.utils.errors import UsageError, unwrap_user_errors
from shared_ops.utils.files import compute_file_hash

# An allowlist, which keeps a run's data and logs out of the zip.
_FILE_PATTERNS = (
    "LICENSE",
    "configs/*.json",
    "configs/*.conf",
    "docs/*.md",
    "models/model.pt",
    "models/*.bin",
)
# `monai.bundle.load` neither sets bundle_root nor puts the bundle on Python's path, and none of
# our code can run until that is done.
_IMPORTS = ["$import inspect", "$import sys"]
_INITIALIZE_STEPS = [
    "$[sys.path.insert(0, str(caller.config_root_path.resolve().parent))"
    " for caller in (each.frame.f_locals.get('self') for each in inspect.stack(0))"
    " if isinstance(caller, monai.bundle.ConfigWorkflow)]",
    {"_target_": "shared_ops.bundling.require_own_code"},
]


def pack(
    output_dir: str | Path, bundles: Sequence[str | Path] = shipped.ALL, name: str | None = None
) -> list[Path]:
    """Write `<name>_v<version>.zip` and its checksum for each bundle. Returns the zips.

    The same bundle always gives the same bytes, and a zip of other content is never replaced.

    Args:
        name: for one bundle, replaces its name. Without it, a bundle whose weights changed
            since it was named gets their hash appended to its name.

    Raises:
        UsageError: a bundle or `name` is invalid, or a zip of other content exists.
    """
    output_directory = Path(output_dir)
    layout.check_writable(output_directory)
    contents = {}
    for bundle in map(Bundle, bundles):
        with unwrap_user_errors():
            bundle.get("network")
        weights_hash = bundle.hash_stages()
        bundle_name = name or _choose_name(bundle, weights_hash)
        path = output_directory / f"{bundle_name}_v{bundle.metadata['version']}.zip"
        if not re.fullmatch(r"\w[\w.-]*", path.name) or path.parent != output_directory:
            raise UsageError(f"{bundle_name} is no name for a bundle; use letters, digits, - and _")
        files = _collect_bundle_files(
            bundle.root, {"name": bundle_name, NAMED_WEIGHTS: weights_hash}
        )
        files |= {member: file.read_bytes() for member, file in list_bundle_code().items()}
        content = _build_zip(bundle_name, files)
        if path in contents or (path.exists() and path.read_bytes() != content):
            raise UsageError(f"{path}: would be replaced; choose another directory or --name")
        contents[path] = content
    with layout.atomic_directory(output_directory, output_directory) as staging_directory:
        for path, content in contents.items():
            (staging_directory / path.name).write_bytes(content)
            line = f"{compute_file_hash(staging_directory / path.name)}  {path.name}\n"
            (staging_directory / (path.name + CHECKSUM_SUFFIX)).write_text(line, encoding="utf-8")
    return list(contents)


def _choose_name(bundle: Bundle, weights_hash: str) -> str:
    """`monai.bundle.download` keeps a bundle of the same name, whatever its version or weights."""
    name = bundle.metadata["name"]
    named_hash = bundle.metadata.get(NAMED_WEIGHTS)
    if not named_hash:
        shipped_root = shipped.SHIPPED / name
        named_hash = (
            Bundle(shipped_root).hash_stages() if shipped_root in shipped.ALL else weights_hash
        )
    if named_hash == weights_hash:
        return name
    return f"{name.removesuffix(f'_{named_hash[:8]}')}_{weights_hash[:8]}"


def _collect_bundle_files(root: Path, metadata_fields: dict[str, str]) -> dict[str, bytes]:
    paths = [
        path
        for pattern in _FILE_PATTERNS
        for subdirectory in ("", f"{GENERATOR_DIRECTORY}/")
        for path in root.glob(subdirectory + pattern)
    ]
    files = {path.relative_to(root).as_posix(): path.read_bytes() for path in paths}
    for path in root.glob("configs/*.json"):
        config = read_config(root, path.stem)
        if path.stem == "metadata":
            requirements = read_config(shipped.ABDOMEN, "metadata")["required_packages_version"]
            config |= metadata_fields | {"required_packages_version": requirements}
            config["bundle_format"] = BUNDLE_FORMAT
        elif path.stem in ("train", "inference") or "initialize" in config:
            for config_id, prefix in (("imports", _IMPORTS), ("initialize", _INITIALIZE_STEPS)):
                config[config_id] = prefix + [
                    step for step in config.get(config_id, []) if step not in prefix
                ]
        files[f"configs/{path.name}"] = json.dumps(config, indent=2).encode() + b"\n"
    return files


def _build_zip(root_name: str, files: dict[str, bytes]) -> bytes:
    with ZipFile(content := io.BytesIO(), "w") as archive:
        for name in sorted(files):
            # With the fixed default date, these make the zip identical on every platform.
            member = ZipInfo(f"{root_name}/{name}")
            member.create_system = 3
            member.external_attr = 0o100644 << 16
            archive.writestr(member, files[name], ZIP_DEFLATED)
    return content.getvalue()
