"""Adapt the abdomen cascade to a site from its unlabelled studies."""

from collections.abc import Sequence
from pathlib import Path

from shared_ops import ranks
from shared_ops.adaptation.contrastmix import ContrastMixStrategy, discover_studies
from shared_ops.adaptation.runner import AdaptationResult, open_initial_model, run_adaptation
from shared_ops.bundling import Bundle
from shared_ops.bundling.shipped import ABDOMEN
from shared_ops.inputs.discovery import Inputs, convert_to_paths
from shared_ops.inputs.dry_run import write_pair_plan
from shared_ops.inputs.studies import DiscoveredStudies
from shared_ops.runtime.device import choose_device
from shared_ops.utils.errors import unwrap_user_errors


def adapt_abdomen(
    pairs: Inputs,
    output_dir: str | Path,
    bundle: str | Path = ABDOMEN,
    device: str = "auto",
    steps: int | None = None,
    leave_out: Sequence[str] = (),
    track: bool = True,
) -> AdaptationResult:
    """Adapt `bundle` to `pairs` with ContrastMix, and evaluate it on held-out studies.

    `output_dir/bundle` gets the adapted weights if they are accepted, and otherwise those of
    `bundle`. A repeated call resumes. Under torchrun, the registrations are sharded by rank.

    Args:
        pairs: directories of studies, directories of one study, DICOM exports, or CSV lists.
        steps: per network; by default 100 per training study, from 300 to 2,000.
        leave_out: names of studies whose patients are held out; by default every fourth patient,
            and at most ten.
        track: record the training in MLflow.

    Raises:
        UsageError: fewer than two patients are usable, or an argument is invalid.
    """
    output_directory = Path(output_dir).resolve()
    with unwrap_user_errors():
        model = open_initial_model(bundle, device, steps)
        inputs = convert_to_paths(pairs)
        strategy = ContrastMixStrategy(model, inputs, output_directory, steps, leave_out)
        return run_adaptation(strategy, output_directory, track)


def plan_pairs(
    pairs: Inputs, output_dir: str | Path, bundle: str | Path = ABDOMEN, device: str = "auto"
) -> tuple[Path, DiscoveredStudies]:
    """List the studies that `adapt_abdomen` would use, in a CSV file that it accepts as `pairs`.

    Returns:
        That file, `output_dir/pairs.csv`, and its studies.
    """
    inputs = convert_to_paths(pairs)
    with unwrap_user_errors():
        model = Bundle(bundle, device=choose_device(device))
        studies = discover_studies(inputs, model, Path(output_dir))
    path = ranks.run_on_main_process(lambda: write_pair_plan(studies, inputs, Path(output_dir)))
    return path, studies
