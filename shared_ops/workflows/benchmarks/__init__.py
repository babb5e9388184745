"""Benchmarks of every feature and interface, and of comparable systems."""
