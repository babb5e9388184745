"""Open, run and write bundles."""

from shared_ops.bundling.bundle import Bundle, get_trained_domains
from shared_ops.bundling.config_context import (
    compute_config_hash,
    get_bundle_root,
    get_running_config,
    launch,
    require_own_code,
)
from shared_ops.bundling.export import assemble_cascade
from shared_ops.bundling.generator import GeneratorSource
from shared_ops.bundling.teacher import open_teacher
from shared_ops.bundling.weights import load_inference_network

__all__ = [
    "Bundle",
    "GeneratorSource",
    "assemble_cascade",
    "compute_config_hash",
    "get_bundle_root",
    "get_running_config",
    "get_trained_domains",
    "launch",
    "load_inference_network",
    "open_teacher",
    "require_own_code",
]
