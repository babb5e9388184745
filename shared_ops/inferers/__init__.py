"""Inferers that run networks on a bundle's working grid. Each one is a `ScanInferer`."""

from shared_ops.inferers.cascade import CascadeInferer
from shared_ops.inferers.coarse import CoarseInferer
from shared_ops.inferers.domains import DomainInferer
from shared_ops.inferers.refinement import PatchVoting, RegionRefinement
from shared_ops.inferers.translation import TranslationInferer

__all__ = [
    "CascadeInferer",
    "CoarseInferer",
    "DomainInferer",
    "PatchVoting",
    "RegionRefinement",
    "TranslationInferer",
]
