import pytest
from hypothesis import given
from hypothesis import strategies as st

from shared_ops.experiments.statistics import (
    MethodInfo,
    apply_holm_correction,
    run_paired_tests,
    summarise_scores,
)


def make_rows(method, dice_scores, **overrides):
    row_keys = {"method": method, "cohort": "c", "structure": "liver"} | overrides
    return [
        row_keys | {"subject": f"s{index}", "dice": dice} for index, dice in enumerate(dice_scores)
    ]


def test_holm_matches_a_worked_example():
    assert apply_holm_correction([0.01, 0.04, 0.03, 0.005]) == pytest.approx(
        [0.03, 0.06, 0.06, 0.02]
    )


@given(st.lists(st.floats(0, 1), min_size=1, max_size=8))
def test_holm_keeps_the_order_and_lies_between_p_and_bonferroni(p_values):
    pairs = sorted(zip(p_values, apply_holm_correction(p_values), strict=True))
    assert all(p <= adjusted <= min(1, p * len(pairs)) for p, adjusted in pairs)
    assert [adjusted for _, adjusted in pairs] == sorted(adjusted for _, adjusted in pairs)


def test_a_subjects_scans_and_folds_count_once():
    cases = (
        make_rows("a", [0.2, 0.8])
        + make_rows("a", [0.4]) * 3
        + make_rows("a", [1, 1], structure="spleen")
    )
    rows_by_structure = {row["structure"]: row for row in summarise_scores(cases)}
    assert rows_by_structure["liver"]["subjects"] == 2
    assert rows_by_structure["liver"]["mean"] == pytest.approx((0.35 + 0.8) / 2)
    assert (rows_by_structure["liver"]["low"], rows_by_structure["liver"]["high"]) == pytest.approx(
        (0.35, 0.8)
    )
    assert rows_by_structure["mean"]["mean"] == pytest.approx((0.675 + 0.9) / 2)


def test_tests_pair_subjects_and_correct_within_their_family():
    base = [0.1, 0.9, 0.3, 0.7, 0.5, 0.6]
    gains = [0.01, 0.02, 0.03, 0.04, 0.05, 0.06]
    better = [dice + gain for dice, gain in zip(base, gains, strict=True)]
    cases = (
        make_rows("proposed", base)
        + make_rows("better", better)[::-1] * 5
        + make_rows("same", base)
    )
    cases += make_rows("ablated", better) + make_rows("itself", base)
    methods = {name: MethodInfo(name, "", None, []) for name in ("proposed", "better", "same")}
    methods |= {name: MethodInfo(name, "", "proposed", ["net"]) for name in ("ablated", "itself")}
    tests = {
        test["method"]: test for test in run_paired_tests(cases, methods, "proposed", "proposed")
    }
    assert tests.keys() == {"better", "same", "ablated"}
    assert tests["better"]["difference"] == pytest.approx(0.035)
    assert tests["better"]["p"] == tests["ablated"]["holm_p"] == pytest.approx(2 / 2**6)
    assert tests["better"]["holm_p"] == pytest.approx(4 / 2**6)
    assert tests["same"]["p"] == 1
    assert [tests[name]["converged"] for name in ("better", "ablated")] == ["yes", "no"]
