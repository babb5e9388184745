"""The paths of the shipped bundles."""

from importlib.util import find_spec
from pathlib import Path

_INSTALLED = find_spec("shiftseg_bundles")
# Without shiftseg, this file is in an unpacked bundle, and the others may be its siblings.
SHIPPED = Path(str(_INSTALLED.origin)).parent if _INSTALLED else Path(__file__).parents[3]
COARSE = SHIPPED / "coarse_unetr"
ABDOMEN = SHIPPED / "contrastmix_refine"
ABDOMEN_MRI = SHIPPED / "abdomen_mri"
GENERATOR = SHIPPED / "cddgan_disentangle"
HIPPOCAMPUS = SHIPPED / "unet_retrain"
CLASSIFIER = SHIPPED / "domain_classifier"
ALL = (COARSE, ABDOMEN, GENERATOR, HIPPOCAMPUS, CLASSIFIER)
