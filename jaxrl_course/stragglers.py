"""What waiting for the slowest rollout costs: a model, and real workers to check it against."""

from jaxrl_course.analysis.stragglers import (
    Timeline,
    expected_utilization,
    read_durations,
    run_workers,
    schedule,
)

__all__ = ["Timeline", "expected_utilization", "read_durations", "run_workers", "schedule"]
