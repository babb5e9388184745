"""The results that the papers report."""

from collections.abc import Iterable, Sequence

from shared_ops.experiments.report import PublishedResults
from shared_ops.experiments.statistics import MEAN

# Lee et al., tables 1 and 3: Dice on the non-contrast scans of 56 subjects.
_ORGANS = ("spleen", "right_kidney", "left_kidney", "gallbladder", "oesophagus", "liver", "aorta")
_STRUCTURES = (*_ORGANS, "inferior_vena_cava", MEAN)
_INTERNAL = {
    "unet3d": (0.937, 0.856, 0.912, 0.690, 0.631, 0.920, 0.880, 0.769, 0.762),
    "roth": (0.940, 0.870, 0.923, 0.701, 0.674, 0.925, 0.891, 0.772, 0.770),
    "synseg": (0.941, 0.868, 0.910, 0.654, 0.652, 0.927, 0.895, 0.780, 0.764),
    "zhu": (0.950, 0.880, 0.918, 0.710, 0.643, 0.932, 0.890, 0.802, 0.781),
    "dou": (0.957, 0.878, 0.938, 0.708, 0.649, 0.930, 0.900, 0.784, 0.788),
    "rap_net": (0.954, 0.874, 0.928, 0.701, 0.653, 0.928, 0.897, 0.790, 0.784),
    "unetr": (0.960, 0.896, 0.936, 0.800, 0.680, 0.949, 0.888, 0.789, 0.798),
    "contrastmix": (0.971, 0.926, 0.950, 0.820, 0.736, 0.960, 0.915, 0.821, 0.820),
    "t_0.1": (0.971, 0.926, 0.950, 0.820, 0.736, 0.960, 0.915, 0.821, 0.820),
    "t_0.5": (0.968, 0.925, 0.944, 0.805, 0.713, 0.958, 0.907, 0.797, 0.814),
    "t_2": (0.969, 0.921, 0.945, 0.790, 0.716, 0.957, 0.909, 0.795, 0.812),
    "t_3": (0.968, 0.924, 0.944, 0.797, 0.741, 0.957, 0.903, 0.794, 0.810),
    "beta_0.5_0.5": (0.971, 0.926, 0.950, 0.820, 0.736, 0.960, 0.915, 0.821, 0.820),
    "beta_1_3": (0.970, 0.926, 0.943, 0.790, 0.684, 0.957, 0.905, 0.799, 0.803),
    "beta_1_5": (0.970, 0.928, 0.946, 0.776, 0.710, 0.959, 0.907, 0.800, 0.810),
    "beta_2_2": (0.970, 0.926, 0.947, 0.784, 0.704, 0.959, 0.907, 0.800, 0.805),
    "beta_5_1": (0.969, 0.926, 0.944, 0.693, 0.695, 0.958, 0.907, 0.792, 0.803),
}
# Table 2: the aorta's Dice and mean surface distance in 29 other subjects.
_EXTERNAL = {
    "unet3d": (0.712, 4.14),
    "roth": (0.735, 3.43),
    "synseg": (0.721, 3.89),
    "zhu": (0.746, 3.01),
    "dou": (0.770, 2.34),
    "rap_net": (0.755, 2.67),
    "unetr": (0.775, 2.41),
    "contrastmix": (0.837, 1.60),
}
# Kalkhof et al., tables 2 and 3.
_HIPPOCAMPUS_COHORTS = ("H_O", "H_C", "H_E, undeformed labels", "classifier, by slice")
_HIPPOCAMPUS: dict[str, Sequence[float | None]] = {
    "unet_p": (0.842, 0.671, 0.723, 0.907),
    "sd_net": (0.796, 0.676, 0.669, 0.792),
    "sa_gan": (None, 0.739, 0.479, None),
    "drgan": (0.667, 0.667, 0.666, 0.328),
    "drgan_retrained": (0.697, 0.697, 0.698, 0.328),
    "cddgan_not_retrained": (0.725, 0.714, 0.668, 0.504),
    "cddgan": (0.808, 0.806, 0.778, 0.504),
}


def get_contrastmix_results(external_names: Iterable[str]) -> PublishedResults:
    scores: dict[tuple[str, ...], float] = {
        (cohort, "dice", method, structure): value
        for cohort in ("non-contrast", "simulated non-contrast")
        for method, values in _INTERNAL.items()
        for structure, value in zip(_STRUCTURES, values, strict=True)
    }
    scores |= {
        (cohort, metric, method, "aorta"): value
        for cohort in ("test", *external_names)
        for method, values in _EXTERNAL.items()
        for metric, value in zip(("dice", "msd_mm"), values, strict=True)
    }
    note = (
        "The paper's CT cohorts are private, so its results are from other scans. Its comparison "
        "methods were fully supervised."
    )
    return PublishedResults(note, scores)


def get_cddgan_results(external_names: Iterable[str]) -> PublishedResults:
    scores: dict[tuple[str, ...], float] = {
        (cohort, "dice" if cohort.startswith("H") else "accuracy", method, MEAN): value
        for method, values in _HIPPOCAMPUS.items()
        for cohort, value in zip(_HIPPOCAMPUS_COHORTS, values, strict=True)
        if value is not None
    }
    note = (
        "The paper scores 52 of the Decathlon's crops, and distorts each slice separately, whereas "
        "these sets distort whole crops. A classifier at chance scores 0.333."
    )
    return PublishedResults(note, scores)
