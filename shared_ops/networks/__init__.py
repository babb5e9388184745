"""Network architectures."""

from shared_ops.networks.body_part import BodyPartRegressor
from shared_ops.networks.cascade import Cascade
from shared_ops.networks.discriminator import Discriminator, Gan, PatchEncoder
from shared_ops.networks.generators import BottleneckEncoder, BottleneckGenerator, SpatialGenerator
from shared_ops.networks.rap_net import RapNet
from shared_ops.networks.slice_unet import SliceUNet
from shared_ops.networks.unet import ResidualUNet
from shared_ops.networks.unetr import CompactUNETR

__all__ = [
    "BodyPartRegressor",
    "BottleneckEncoder",
    "BottleneckGenerator",
    "Cascade",
    "CompactUNETR",
    "Discriminator",
    "Gan",
    "PatchEncoder",
    "RapNet",
    "ResidualUNet",
    "SliceUNet",
    "SpatialGenerator",
]
