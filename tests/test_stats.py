import numpy as np
import pytest
import scipy.stats
from pytest import approx

from jaxrl_course import stats


def test_statistics_by_hand():
    assert stats.iqm([1, 2, 3, 4, 5, 6, 7, 1000]).value == 4.5
    assert stats.iqm([[1, 2, 3, 4], [5, 6, 7, np.nan]])[::3] == (3.5, 8)
    assert stats.iqm([1, 2, 3, np.nan]).diverged == 1
    assert stats.iqm([[1, 1, 1], [5, 5, 5]])[:3] == (3, 3, 3)  # resampled within each task
    assert stats.probability_of_improvement([1, 2, 3], [2, 2]).value == approx(0.5)
    assert stats.probability_of_improvement([[5], [0, 1]], [[1], [1, 1]]).value == approx(0.625)
    assert stats.performance_profile([1, 2, 3, np.nan], [0, 2]).value.tolist() == [0.75, 0.25]


@pytest.mark.parametrize("runs", [10, 40])
def test_intervals_cover_the_truth_about_95_percent_of_the_time(runs):
    random, law = np.random.default_rng(1), scipy.stats.gamma(4)
    truth = law.expect(lb=law.ppf(0.25), ub=law.ppf(0.75), conditional=True)
    found = [stats.iqm(law.rvs(runs, random_state=random)) for _ in range(600)]
    coverage = np.mean([x.low <= truth <= x.high for x in found])
    print(f"coverage with {runs} runs: {coverage}")
    assert 0.925 <= coverage <= 0.98
