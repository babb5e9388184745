"""Remap a trained output layer to other labels."""

from collections.abc import Sequence

import torch
from torch import nn

from shared_ops.bundling.weights import Weights
from shared_ops.images.label_names import match_label_names


def remap_output_layer(
    weights: Weights, network: nn.Module, old_labels: Sequence[str], new_labels: Sequence[str]
) -> Weights:
    """Return the `weights` of `network`, with one output per label of `new_labels`.

    A label keeps the output of its name or of a synonym in `old_labels`.
    """
    *_, layer = (
        name
        for name, module in network.named_modules()
        if getattr(module, "out_channels", 0) == len(old_labels) + 1
        and getattr(module, "bias", None) is not None
    )
    matches = match_label_names(new_labels, old_labels)
    rows = [0, *(old_labels.index(name) + 1 if name else len(old_labels) + 1 for name in matches)]
    remapped = {}
    for key in (f"{layer}.weight", f"{layer}.bias"):
        # A new label starts from the mean of the foreground outputs, so its prior is low.
        remapped[key] = torch.cat([weights[key], weights[key][1:].mean(0, keepdim=True)])[rows]
    return weights | remapped
