"""Datalists, splits, the case cache and the patch loader."""

from shared_ops.datasets.cache import CachedCaseDataset
from shared_ops.datasets.datalist import find_pairs, read_datalist, select_trainer_id
from shared_ops.datasets.domains import DomainCohorts, get_domain_names
from shared_ops.datasets.loader import PatchLoader
from shared_ops.datasets.pseudo_labels import CompleteLabelsd
from shared_ops.datasets.scan_dataset import ScanDataset

__all__ = [
    "CachedCaseDataset",
    "CompleteLabelsd",
    "DomainCohorts",
    "PatchLoader",
    "ScanDataset",
    "find_pairs",
    "get_domain_names",
    "read_datalist",
    "select_trainer_id",
]
