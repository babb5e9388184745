"""The methods and folds of the ContrastMix experiment."""
