"""Replace a network's convolutions with faster or safer ones that compute the same function."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval, parametrize

_CONVOLUTION_ARGUMENTS = (
    *("in_channels", "out_channels", "kernel_size", "stride"),
    *("padding", "dilation", "groups", "padding_mode"),
)


class _ReplacementMixin(nn.Module):
    def reset_parameters(self) -> None:
        """Skip the initialisation, which would advance the random number generator."""


class _ThinMapGuardMixin(_ReplacementMixin):
    def forward(self, input: Tensor) -> Tensor:
        if min(input.shape[2:]) > 2:
            return super().forward(input)
        with torch.autocast("cpu", enabled=False):
            return super().forward(input.float())


class _GuardedConv2d(_ThinMapGuardMixin, nn.Conv2d):
    pass


class _GuardedConv3d(_ThinMapGuardMixin, nn.Conv3d):
    pass


class _OneDnnConv3d(_ReplacementMixin, nn.Conv3d):
    def forward(self, input: Tensor) -> Tensor:
        if torch.is_autocast_enabled("cpu"):
            return super().forward(input)
        arguments: tuple[Any, ...] = (self.padding, self.stride, self.dilation, self.groups)
        return torch.mkldnn_convolution(input, self.weight, self.bias, *arguments)


def _replace_convolution(network: nn.Module, name: str, subclass: type[nn.Module]) -> None:
    """Replace the submodule `name` with a `subclass` that has the same parameter objects."""
    original = network.get_submodule(name)
    replacement = subclass(**{key: getattr(original, key) for key in _CONVOLUTION_ARGUMENTS})
    replacement.bias = original.bias
    is_training = original.training
    if parametrize.is_parametrized(original):
        del replacement.weight
        # In training mode, the transfer would advance the power iteration of a spectral norm.
        parametrize.transfer_parametrizations_and_params(original.eval(), replacement.eval())
    else:
        replacement.weight = original.weight
    network.set_submodule(name, replacement.train(is_training))


def guard_thin_maps(network: nn.Module) -> None:
    """Make the submodules of `network` convolve feature maps with a side of 2 or less in float32.

    This is for training on a CPU: in bfloat16, oneDNN leaves parts of the weight gradient
    uninitialised for some such maps.
    """
    subclasses: dict[type, type] = {nn.Conv2d: _GuardedConv2d, nn.Conv3d: _GuardedConv3d}
    module: Any
    for name, module in list(network.named_modules(remove_duplicate=False))[1:]:
        subclass = subclasses.get(parametrize.type_before_parametrizations(module))
        if subclass and max(module.kernel_size) > 1:
            _replace_convolution(network, name, subclass)


def fold_batch_norm(network: nn.Module) -> nn.Module:
    """Merge each 3D batch norm into the preceding convolution. `network` must be in eval mode."""
    for layers in [module for module in network.modules() if isinstance(module, nn.Sequential)]:
        for index, (layer, next_layer) in enumerate(pairwise(list(layers))):
            if isinstance(layer, nn.Conv3d | nn.ConvTranspose3d) and isinstance(
                next_layer, nn.BatchNorm3d
            ):
                layers[index] = fuse_conv_bn_eval(layer, next_layer, transpose=layer.transposed)
                layers[index + 1] = nn.Identity()
    return network


def prefer_onednn(network: nn.Module) -> nn.Module:
    """Make the 3D convolutions in `network` use oneDNN on a CPU.

    For a single small volume, PyTorch would select an implementation that is 3 times slower.
    """
    if not torch.backends.mkldnn.is_available():
        return network
    for name, module in list(network.named_modules(remove_duplicate=False))[1:]:
        if type(module) is nn.Conv3d and module.weight.is_cpu and module.padding_mode == "zeros":
            _replace_convolution(network, name, _OneDnnConv3d)
    return network
