"""The code that all shiftseg bundles share."""

import os

__version__ = "0.2.0"

# Huge pages avoid most page faults of large, short-lived tensors. PyTorch reads this variable once,
# at its first allocation, so it must be set on import.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
