import numpy as np
import pytest
import scipy.stats
from pytest import approx

from jaxrl_course.analysis import stats


def test_statistics_by_hand():
    assert stats.iqm([1, 2, 3, 4, 5, 6, 7, 1000]).value == 4.5
    assert stats.iqm([[1, 2, 3, 4], [5, 6, 7, np.nan]])[::3] == (3.5, 8)
    assert stats.iqm([1, 2, 3, np.nan]).diverged == 1
    assert stats.iqm([[1, 1, 1], [5, 5, 5]])[:3] == (3, 3, 3)  # resampled within each task
    assert stats.probability_of_improvement([1, 2, 3], [2, 2]).value == approx(0.5)
    assert stats.probability_of_improvement([[5], [0, 1]], [[1], [1, 1]]).value == approx(0.625)
    assert stats.performance_profile([1, 2, 3, np.nan], [0, 2]).value.tolist() == [0.75, 0.25]


@pytest.mark.parametrize("runs", [6, 10, 40])
def test_intervals_cover_the_truth_about_95_percent_of_the_time(runs):
    random, law = np.random.default_rng(1), scipy.stats.gamma(4)
    truth = law.expect(lb=law.ppf(0.25), ub=law.ppf(0.75), conditional=True)
    found = [stats.iqm(law.rvs(runs, random_state=random)) for _ in range(600)]
    coverage = np.mean([x.low <= truth <= x.high for x in found])
    print(f"coverage with {runs} runs: {coverage}")
    assert 0.925 <= coverage <= 0.98


@pytest.mark.parametrize("runs", [1, 2, 3, 4])
def test_too_few_runs_are_marked_and_get_no_interval(runs):
    for estimate in (stats.iqm(np.arange(runs)), stats.mean(np.arange(runs))):
        assert np.isnan([estimate.low, estimate.high]).all()
        assert "too few runs" in str(estimate)
    assert np.isnan(stats.performance_profile(np.arange(runs), [0.5]).low).all()


@pytest.mark.parametrize(
    ("estimate", "truth"),
    [
        (lambda draw: stats.mean(draw((4, 2))), 0),
        (lambda draw: stats.iqm(draw((2, 3))), 0),
        (lambda draw: stats.probability_of_improvement(draw(3), draw(3)), 0.5),
        (lambda draw: stats.probability_of_improvement(draw(5) + 2.5, draw(5)), 0.9615),
        (lambda draw: stats.performance_profile(draw(8), [1.3]), 0.0968),
    ],
)
def test_intervals_cover_with_few_runs_a_task_and_when_all_runs_agree(estimate, truth):
    draw = np.random.default_rng(2).standard_normal
    found = [estimate(draw) for _ in range(300)]
    assert np.mean([x.low <= truth <= x.high for x in found]) >= 0.92


def test_a_share_of_runs_that_all_agree_has_wilsons_interval():
    theirs = scipy.stats.binomtest(8, 8).proportion_ci(method="wilson")
    assert np.ravel(stats.performance_profile([5] * 8, [0])[1:3]) == approx(theirs)
