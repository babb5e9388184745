"""The papers' comparison methods, controls, and the reference systems of the benchmarks."""

from shared_ops.baselines.controls import HistogramMatching, MeanMaskInferer
from shared_ops.baselines.cycle_gan import CycleGan
from shared_ops.baselines.dou import DouLoss, DouUNet
from shared_ops.baselines.joint import JointTrainer
from shared_ops.baselines.roth import BalancedCELoss, Candidatesd
from shared_ops.baselines.sa_gan import SaGan, attach_frozen_unet
from shared_ops.baselines.sd_net import BlankLabeld, SdNet
from shared_ops.baselines.synseg import SliceSegmenter, SynSegNet
from shared_ops.baselines.two_phases import TwoPhaseLoader, Unlabelledd, read_noncontrast_cases
from shared_ops.baselines.unmixed import Unmixedd
from shared_ops.baselines.zhu import MultiScale, OrganIdd, ScaleLoss, ZhuInferer

__all__ = [
    "BalancedCELoss",
    "BlankLabeld",
    "Candidatesd",
    "CycleGan",
    "DouLoss",
    "DouUNet",
    "HistogramMatching",
    "JointTrainer",
    "MeanMaskInferer",
    "MultiScale",
    "OrganIdd",
    "SaGan",
    "ScaleLoss",
    "SdNet",
    "SliceSegmenter",
    "SynSegNet",
    "TwoPhaseLoader",
    "Unlabelledd",
    "Unmixedd",
    "ZhuInferer",
    "attach_frozen_unet",
    "read_noncontrast_cases",
]
