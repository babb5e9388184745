"""DEEDS registration (Heinrich et al., 2013) in physical space, on a CPU or a GPU."""

from shared_ops.registration.deeds import Registration, register_volumes
from shared_ops.registration.deformation import Deformation

__all__ = ["Deformation", "Registration", "register_volumes"]
