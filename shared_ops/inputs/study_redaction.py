"""Pseudonymise patient names in the study names and paths in an adaptation's report."""

from collections.abc import Sequence
from pathlib import Path

from shared_ops.inputs.redaction import find_replacements
from shared_ops.inputs.studies import DiscoveredStudies
from shared_ops.utils.types import PHASES


def find_study_replacements(inputs: Sequence[Path], studies: DiscoveredStudies) -> dict[str, str]:
    """Return the replacements for `redact_strings`, for the paths and names of `studies`."""
    directories = [path.resolve() for path in inputs if path.is_dir()]
    scans = [case[phase] for case in studies.cases for phase in PHASES]
    replacements = find_replacements([*directories, *scans])
    pseudonyms = {Path(path).name: Path(stored).name for path, stored in replacements.items()}
    # A study is named after its directory, and after the parent too where names repeat.
    for name in [*(case["name"] for case in studies.cases), *studies.failures]:
        stored_name = f"_{name}_"
        for component in sorted(pseudonyms, key=len, reverse=True):
            stored_name = stored_name.replace(f"_{component}_", f"_{pseudonyms[component]}_")
        if stored_name[1:-1] != name:
            replacements[name] = stored_name[1:-1]
    return replacements
