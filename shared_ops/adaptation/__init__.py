"""Unsupervised domain adaptation: one runner, its strategies and their acceptance criteria."""

from shared_ops.adaptation.pair_registration import PairRegistrar, register_cases

__all__ = ["PairRegistrar", "register_cases"]
