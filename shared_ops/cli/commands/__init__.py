"""One module per command, with `add_parser` and the function that runs the command.

A module imports its workflow inside that function, so that `--help` does not import torch and a
command loads only what it uses.
"""
