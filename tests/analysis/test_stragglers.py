import json

import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from jaxrl_course.analysis import stragglers


def test_the_example(jaxrl, tmp_path):
    status, out, _ = jaxrl(
        "bench",
        "straggler",
        "--durations",
        1,
        1,
        2,
        8,
        "--workers",
        4,
        "--json",
        "--plot",
        tmp_path / "a.png",
    )
    assert status == 0
    assert json.loads(out) == {
        mode: {"utilization": 0.375, "makespan": 8} for mode in ("barrier", "refill")
    }
    assert (tmp_path / "a.png").exists()


def test_schedules_by_hand():
    barrier, refill = (
        stragglers.schedule([8, 1, 1, 2, 3], 2, mode) for mode in ("barrier", "refill")
    )
    assert (barrier.start.tolist(), barrier.makespan) == ([0, 0, 8, 8, 10], 13)
    assert (refill.start.tolist(), refill.makespan, refill.utilization) == (
        [0, 0, 1, 2, 4],
        8,
        15 / 16,
    )
    assert stragglers.schedule([2], 10**9, "refill").utilization == 1e-9


@given(st.lists(st.integers(1, 50), min_size=1, max_size=40), st.integers(1, 9))
def test_refill_is_never_slower_and_meets_grahams_bound(durations, workers):
    barrier, refill = (
        stragglers.schedule(durations, workers, mode).makespan for mode in ("barrier", "refill")
    )
    assert (
        max(sum(durations) / workers, *durations)
        <= refill
        <= min(barrier, sum(durations) / workers + max(durations))
    )


@pytest.mark.parametrize("workers", [1, 4, 1000])
def test_expected_utilization_against_closed_forms(workers):
    assert stragglers.expected_utilization(scipy.stats.uniform(), workers) == approx(
        (workers + 1) / (2 * workers), rel=1e-4
    )
    harmonic = (1 / np.arange(1, workers + 1)).sum()
    assert stragglers.expected_utilization(scipy.stats.expon(), workers) == approx(
        1 / harmonic, rel=1e-4
    )
    assert stragglers.expected_utilization([1, 3], workers) == approx(2 / (3 - 2 * 0.5**workers))


def test_real_workers_wait_at_the_barrier():
    timeline = stragglers.run_workers([0.05, 0.001, 0.001, 0.001], 2, "barrier")
    assert timeline.start[2:].min() >= timeline.end[:2].max()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--durations 1 -2", "number 2 is -2"),
        ("--durations 1 nan", "finite"),
        ("--durations", "--durations"),
        ("--durations 1 x", "'x'"),
        ("--durations 0 0", "all 0"),
        ("--durations 1 --workers 0", "workers"),
        ("--file nowhere.csv", "no file"),
    ],
)
def test_bad_input(jaxrl, arguments, message):
    status, out, err = jaxrl("bench", "straggler", *arguments.split())
    assert (status, out) == (2, "")
    assert message in err


@pytest.mark.parametrize(
    "text",
    ["id,Seconds\na,0.5\nb,1.5\n", "Log\n\nid;seconds\na;0,5\n;\nb;1,5\n", "seconds\n0,5\n1,5\n"],
)
def test_durations_from_a_file(tmp_path, text):
    (tmp_path / "log.csv").write_text(text)
    assert stragglers.read_durations(tmp_path / "log.csv", "seconds").tolist() == [0.5, 1.5]
