"""The sentences that open each page, on made-up results whose findings are known."""

import analyses
import numpy as np
import pandas as pd
import pytest
from scipy import stats

from latent_ood.calibration.thresholds import conformal_threshold
from latent_ood.report import benchmark, estimates, findings, open_set, shift_findings, sweep, verdict_findings


def told(module, results):
    return " ".join(module.found(results)), " ".join(module.odd(results))


def test_a_clear_winner_is_named_and_nothing_is_odd(tmp_path):
    aurocs = {"poor": [0.70, 0.71, 0.72], "good": [0.90, 0.91, 0.93], "fair": [0.80, 0.82, 0.82]}
    found, odd = told(benchmark, analyses.benchmark(tmp_path, aurocs))
    assert "“good” has the highest AUROC, 91.33%. Next is “fair”, with 81.33%. Its 3 seeds confirm the lead." in found
    assert not odd


@pytest.mark.parametrize(
    ("aurocs", "said", "unsaid"),
    [
        (
            {"x": [0.9, 0.8, 0.86], "y": [0.8, 0.9, 0.85], "w": [0.6, 0.5, 0.57]},
            "do not confirm its lead over “y”.",
            "“w”.",
        ),
        ({"x": [0.9, 0.8], "y": [0.8, 0.900001], "w": [0.6, 0.6]}, "“x” and “y” tie for the highest AUROC", "confirm"),
        ({"x": [0.9, 0.9], "y": [0.9, 0.9]}, "the AUROC is 90.00% for “x” and “y” alike", "has the highest"),
        ({"x": [0.9, 0.8]}, "the AUROC is 85.00% for “x”.", "Next"),
        ({"x": [0.9], "y": [0.6]}, "Next is “y”, with 60.00%.", "confirm"),
        # It leads only by the seed that the other lacks.
        ({"x": [0.99, 0.7, 0.7], "y": [None, 0.75, 0.75]}, "do not confirm its lead over “y”", "confirm the lead"),
    ],
)
def test_no_lead_is_claimed_that_the_seeds_do_not_show(tmp_path, aurocs, said, unsaid):
    found, _ = told(benchmark, analyses.benchmark(tmp_path, aurocs))
    assert said in found and unsaid not in found


def test_seeds_separate_as_scipys_paired_test_does():
    rng = np.random.default_rng(0)
    pairs = [pd.DataFrame(rng.normal([0, 1], size=(rng.integers(2, 12), 2))) for _ in range(60)]
    expected = [stats.ttest_rel(pair[0], pair[1]).pvalue < 0.05 for pair in pairs]
    assert [findings.seeds_separate(pair[0], pair[1]) for pair in pairs] == expected and 5 < sum(expected) < 55


def test_sound_thresholds_pass_the_limit_of_chance_one_time_in_twenty():
    rng, limit = np.random.default_rng(0), findings.chance_limit(0.05, 200, 1000)
    rates = [np.mean(rng.random(1000) > conformal_threshold(rng.random(200), 0.05)) for _ in range(2000)]
    assert np.mean(np.array(rates) > limit) == pytest.approx(0.05, abs=0.015)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"aurocs": {"x": [0.9]}}, "There is one seed"),
        ({"aurocs": {"x": [0.3, 0.32]}}, "below the 50% of a guess for “x” on “a” (31.0%)"),
        ({"aurocs": {"x": [0.495, 0.497]}}, "cannot be told from the 50% of a guess for “x” on “a” (49.6%)"),
        ({"false_alarms": {"x": 0.055}}, "above α = 5% for “x” (5.5%). That breaks no promise"),
        ({"false_alarms": {"x": 0.12}}, "above α = 5% for “x” (12.0%). That is too many"),
        ({"accuracies": [0.9, 0.1, 0.91]}, "below the median of 90.0% for seed 1 (10.0%)"),
        ({"accuracies": [0.3, 0.3, 0.3]}, "is only 30.0%"),
        ({"far": {"x": [0.7] * 3}}, "below the near sets' for 1 of 1 detector: “x”"),
        (
            {"aurocs": {"x": [0.9, None, 0.9]}, "notes": ["Seed 1 diverged.", "Other."]},
            "The figures rest on 2 of the 3 seeds, without seed 1. Seed 1 diverged.",
        ),
        (
            {"aurocs": {"x": [0.9] * 3, "y": [None, 0.8, None]}},
            "of “y” rest on 1 of the 3 seeds, without seeds 0 and 2",
        ),
    ],
)
def test_each_oddity_of_a_benchmark_is_told_and_no_other(tmp_path, options, said):
    saved = analyses.benchmark(tmp_path, **{"aurocs": {"x": [0.9, 0.91, 0.92]}} | options)
    odd = list(benchmark.odd(saved))
    assert said in " ".join(odd) and len(odd) == 1 + ("notes" in options)


def test_a_rate_that_only_rounds_to_above_alpha_is_not_odd(tmp_path):
    saved = analyses.benchmark(tmp_path, {"x": [0.9, 0.91]})
    saved.config["analysis"]["alpha"] = 0.0199
    said = [list(findings.false_alarms(saved, {"x": rate}, "test", "validation")) for rate in (0.0198, 0.021)]
    assert list(map(len, said)) == [0, 1]


def test_a_plain_shift_study_has_nothing_odd(tmp_path):
    found, odd = told(shift_findings, analyses.shift(tmp_path, seeds=50))
    assert "mean class accuracy is 95.0%. On the shifted sets it is 80.0% (“target_clean”)" in found
    assert "flags 0.8% of that familiar set" in found and "The 50 seeds do not show whether" in found
    assert "“knn” has the highest AUROC, 90.00%" in found and "“msp” has the lowest area under the risk curve" in found
    assert "holds the truth in 150 of 150" in found and "need not" not in found and not odd


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"seeds": 2}, "cannot tell whether a seed with more inliers is more accurate: that takes three seeds"),
        ({"seeds": 50, "slope": 3}, "in 3 of 9 correlations in Table 4"),
        ({"seeds": 50, "slope": 3}, "tends to be more accurate. The strongest is r = 0.9"),
        ({"seeds": 50, "slope": -3}, "tends to be less accurate. The strongest is r = −0.9"),
        ({"flagged": 0.9}, "An outlier need not be a mistake: 90.0% of “target_clean” is flagged, and 20.0%"),
        ({"accuracy": 0.3}, "A mistake need not be an outlier: 20.0% of “target_clean” is flagged, and 70.0%"),
        ({"estimate": 0.95}, "misses the truth more often than not on “target_clean” (estimated 95.0%, true 80.0%)"),
    ],
)
def test_a_shift_study_says_how_outliers_and_accuracy_go_together(tmp_path, options, said):
    assert said in " ".join(told(shift_findings, analyses.shift(tmp_path, **options)))


@pytest.mark.parametrize(
    ("rates", "copies", "causes"),
    [
        ({("test_noisy", 1): 0.7}, 6, {"trained on", "noisy copies"}),
        ({("test_noisy", 1): 0.7}, 1, {"trained on"}),
        ({("test_noisy", k): 0.7 for k in (1, 10, 100)}, 6, {"trained on"}),  # it stays as high past the copies
        ({("source_clean", 1): 0.2}, 6, {"a clean chip is itself a shift"}),
        ({("test_noisy", 1): 0.015}, 6, set()),
    ],
)
def test_algorithm_1_is_blamed_on_a_cause_only_where_the_results_show_it(tmp_path, rates, copies, causes):
    _, odd = told(shift_findings, analyses.shift(tmp_path, algorithm1=rates, copies=copies))
    assert {x for x in ("trained on", "noisy copies", "a clean chip is itself a shift") if x in odd} == causes
    assert (f"Algorithm 1 flags {max(rates.values()):.1%}" in odd) == bool(causes)


def test_the_open_set_study_weighs_its_leader_and_the_papers_figures(tmp_path):
    aurocs = {"subspace": [0.975, 0.976], "softmax": [0.8, 0.81], "dpn": [0.98, 0.985]}
    found, odd = told(open_set, analyses.open_set(tmp_path, aurocs, alpha=0.1))
    assert "“dpn” has the highest AUROC, 98.25%" in found and "overlaps the interval of “subspace”." in found
    assert "“dpn” trains on images of other OOD classes" in odd and "α = 10%, not the α = 5%" in odd
    assert "over test images for “softmax” (94.15%, against 80.50%)." in odd
    assert not told(open_set, analyses.open_set(tmp_path, {"subspace": [0.975, 0.976], "best": [0.99, 0.99]}))[1]


def test_the_suite_of_shifts_is_summed_up_without_its_unshifted_set(tmp_path):
    results = []
    for name, truth in (("shift_none_0_balanced", 0.1), ("shift_gain_1_balanced", 0.8), ("shift_gain_2_half", 0.7)):
        results += analyses.rows("accuracy", name, [truth])
        for end, method, value in (
            *(("", *x) for x in (("geometry", 0.8), ("cot", 0.9), ("atc", 0.82))),
            ("_low", "geometry", 0.75),
            ("_high", "geometry", 0.85),
        ):
            results += analyses.rows(f"accuracy_estimate{end}", name, [value], method=method)
    [said] = estimates.found_under_shifts(analyses.save(tmp_path, "demo", 1, results, {}))
    assert "off by 5.0 points on average, against 7.0 for the best published estimator, “atc”" in said
    assert "in 50% of cases" in said


def points(*figures):
    return [
        ({"w": str(w)}, {(row, "AUROC"): pd.Series(seeds) for row, seeds in own.items()})
        for w, own in enumerate(figures)
    ]


def test_a_sweep_tells_what_moved_most_and_whether_seeds_confirm_it():
    still = {"still": [0.9, 0.9, 0.9]}
    found, odd = told(sweep, points(still | {"x": [0.8, 0.81, 0.82]}, still | {"x": [0.4, 0.41, 0.421]}))
    assert "most for “x”, from 41.03% at w=1 to 81.00% at w=0. The seeds confirm" in found and "“x” at w=1" in odd
    found, odd = told(sweep, points({"x": [0.8, 0.9, 0.7]}, {"x": [0.9, 0.8]}))
    assert "do not confirm" in found and "fewer than 3 seeds: w=1 (2)" in odd
    found, odd = told(sweep, points({"x": [0.8]}, {"x": [0.9]}))
    assert "confirm" not in found and "one seed" in odd
    assert "does not change" in told(sweep, points(still, still))[0]
    assert "no change to report. “AUROC” is between 80.00% and 90.00%" in told(sweep, points(still, {"x": [0.8]}))[0]


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({}, ""),
        ({"drifted": True, "outliers": 90}, ""),
        ({"drifted": True}, "though only 4.0% of its inputs are outliers"),
        ({"outliers": 30}, "No drift was found, though 15.0% of the inputs are outliers"),
        ({"outliers": 30, "alpha": None}, ""),
        ({"tenths": [0.8]}, "80% of the batch lies in the most ordinary tenth"),
        ({"tenths": [1.0], "rows": 2}, ""),
    ],
)
def test_a_verdict_explains_what_seems_to_contradict_it(changes, said):
    summary = {"rows": 200, "alpha": 0.05, "outliers": 8, "p_value": 0.5, "drifted": False, "tenths": [0.1]}
    odd = " ".join(verdict_findings.odd_in_batch(summary | changes))
    assert said in odd and bool(said) == bool(odd)


def history(alarms):
    plain = {"accuracy": {"value": 0.9, "low": 0.85}, "true_accuracy": None, "detector_changed": False}
    return [
        plain | {"look": look, "alarm": x == "!", "drifted": x != ".", "unfamiliar_share": {"value": look / 100}}
        for look, x in enumerate(alarms, 1)
    ]


@pytest.mark.parametrize(
    ("alarms", "said"),
    [
        (".", "number 1, raised no alarm. The history has 1 batch and 0 alarms. If"),
        ("..!", "number 3, raised an alarm. The history has 3 batches and 1 alarm. If"),
        (
            "!.!!",
            "since number 3 has raised an alarm, 2 in a row. The history has 4 batches and 3 alarms, at batches 1,",
        ),
        ("!" * 7 + ".", "7 alarms, at batches 3, 4, 5, 6, 7 and 2 earlier."),
        ("....", "is 4% in batch 4. Before, it was between 1% and 3%."),
    ],
)
def test_a_history_opens_with_where_things_stand(alarms, said):
    assert said in " ".join(verdict_findings.found_in_history(history(alarms), 0.05))
    assert not list(verdict_findings.odd_in_history(history(alarms)))


def test_a_history_names_its_odd_batches():
    entries = history(".?..")
    entries[0]["true_accuracy"], entries[2]["true_accuracy"], entries[3]["detector_changed"] = 0.9, 0.5, True
    quiet, worse, changed = verdict_findings.odd_in_history(entries)
    assert "batch 2 would count as drifted" in quiet and "1 of the 2 with labels: batch 3" in worse
    assert "changed at batch 4" in changed
