"""Operations on arrays and voxel grids, without I/O."""

from shared_ops.images.intensity import PercentileScaling

__all__ = ["PercentileScaling"]
