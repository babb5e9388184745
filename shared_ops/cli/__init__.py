"""The `shiftseg` command: arguments and printing only."""
