"""ContrastMix without its mixing."""

import numpy as np

from shared_ops.transforms import RandBetaMixd


class Unmixedd(RandBetaMixd):
    """Concatenates both phases of a batch without mixing the samples."""

    def randomize(self, data: int) -> None:
        self.h = np.ones(data)
        self.partners = np.arange(data)
