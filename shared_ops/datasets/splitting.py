"""Split cases so that no subject is both trained and evaluated on."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from shared_ops.utils.types import Case

VALIDATION_INTERVAL = 5


def select_held_out_subjects(
    subjects: Sequence[str],
    interval: int,
    offset: int = 0,
    max_count: int | None = None,
    seed: int | None = None,
    domains: Sequence[str] | None = None,
) -> set[str]:
    """Select every `interval`-th distinct subject, starting at index `offset`.

    Args:
        subjects: the subject id of each case.
        max_count: the maximum number of selected subjects per stratum.
        seed: sort the subjects and shuffle them; by default they keep their order of appearance.
        domains: the domain of each case. Subjects with equal sets of domains form a stratum.
    """
    subject_domains = defaultdict(set)
    for subject, domain in zip(subjects, domains or [""] * len(subjects), strict=True):
        subject_domains[subject].add(domain)
    strata = defaultdict(list)
    for subject in subject_domains if seed is None else sorted(subject_domains):
        strata[frozenset(subject_domains[subject])].append(subject)
    generator = np.random.default_rng(seed)
    held_out = set()
    for stratum in strata.values():
        order = np.arange(len(stratum)) if seed is None else generator.permutation(len(stratum))
        held_out |= {stratum[index] for index in order[offset::interval][:max_count]}
    return held_out


def partition_cases(
    cases: Iterable[Case], subjects: Iterable[str], held_out_subjects: Collection[str]
) -> tuple[list[Case], list[Case]]:
    """Return the training and the held-out `cases`; `subjects` has the subject id of each."""
    training: list[Case] = []
    held_out: list[Case] = []
    for case, subject in zip(cases, subjects, strict=True):
        (held_out if subject in held_out_subjects else training).append(case)
    return training, held_out
