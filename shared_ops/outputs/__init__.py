"""Result writers, resume state and cohort tables."""

from shared_ops.outputs.crop_writers import DomainWriter, TranslationWriter
from shared_ops.outputs.mask_writer import MaskWriter
from shared_ops.outputs.result_writer import ResultWriter

__all__ = ["DomainWriter", "MaskWriter", "ResultWriter", "TranslationWriter"]
