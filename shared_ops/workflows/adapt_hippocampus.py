"""Adapt the hippocampus model to a new scanner from its unlabelled scans."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from shared_ops.adaptation.cddgan import SITE_NAME_PATTERN, CddGanStrategy
from shared_ops.adaptation.runner import AdaptationResult, open_initial_model, run_adaptation
from shared_ops.bundling.shipped import HIPPOCAMPUS
from shared_ops.inputs.discovery import Inputs
from shared_ops.utils.errors import UsageError, unwrap_user_errors

STEPS = 600
_DEFAULT_SITE = "new"


def adapt_hippocampus(
    scans: Inputs | Mapping[str, Inputs],
    source: str | Path,
    output_dir: str | Path,
    bundle: str | Path = HIPPOCAMPUS,
    device: str = "auto",
    steps: int = STEPS,
    self_training: bool = False,
    track: bool = True,
) -> AdaptationResult:
    """Learn the domain of `scans` with CDD-GAN, and retrain `bundle` on `source` translated to it.

    `output_dir/bundle` gets the adapted weights if they are accepted, and otherwise those of
    `bundle`. A repeated call resumes.

    Args:
        scans: head scans, crops, or directories of them; for several sites, these by site name.
        source: a directory of labelled crops with a datalist.
        steps: per retraining; the GAN trains for twice as many.
        self_training: retrain once more, with pseudo-labels of `scans` added.
        track: record the training in MLflow.

    Raises:
        UsageError: a site has no usable scan, or an argument is invalid.
    """
    sites = scans if isinstance(scans, Mapping) else {_DEFAULT_SITE: scans}
    with unwrap_user_errors():
        model = open_initial_model(bundle, device, steps)
        strategy = CddGanStrategy(model, sites, source, steps, self_training)
        return run_adaptation(strategy, Path(output_dir).resolve(), track)


def parse_site_arguments(arguments: Sequence[Path]) -> Inputs | dict[str, Inputs]:
    """Group `arguments` of the form NAME=PATH by site; return other arguments unchanged.

    Raises:
        UsageError: only some arguments have a site name.
    """
    sites: dict[str, Any] = {}
    for argument in arguments:
        name, _, path = str(argument).partition("=")
        if path and SITE_NAME_PATTERN.fullmatch(name) and not argument.exists():
            sites.setdefault(name, []).append(Path(path).expanduser())
    if sites and sum(map(len, sites.values())) < len(arguments):
        raise UsageError("only some inputs name a site; pass all as NAME=PATH, or none")
    return sites or arguments
