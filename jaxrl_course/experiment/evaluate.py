"""Score a policy on a task."""

from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxrl_course.backends import lapack
from jaxrl_course.backends.hardware import host_memory
from jaxrl_course.catalog import registry
from jaxrl_course.compiled import loop
from jaxrl_course.core.errors import InputError
from jaxrl_course.core.limits import EPISODES, within
from jaxrl_course.core.settings import SEED, check_type, checked
from jaxrl_course.core.trees import nbytes
from jaxrl_course.core.types import Key
from jaxrl_course.envs.check import check_indices, check_shapes
from jaxrl_course.envs.spaces import Box, Indices, Space
from jaxrl_course.envs.task import Task, actions_of, step_shapes
from jaxrl_course.envs.vec_env import vec_env
from jaxrl_course.language import evaluation
from jaxrl_course.language.model import LanguageModel
from jaxrl_course.networks.inputs import Inputs
from jaxrl_course.policies.policy import Policy

if TYPE_CHECKING:
    import pandas as pd

_play = lapack.jit(loop.evaluate_policy, static=(3,))


def checked_play(
    policy: Policy, task: Any, episodes: int, seed: int
) -> tuple[Policy, Task, int, Key]:
    """These, with a key for the seed, once `policy` is known to fit the task."""
    check_type("policy", policy, Policy, "an rl.Policy, such as result.policy() returns")
    task = registry.make(task)
    check_shapes(task)
    check_indices(task)
    ours = policy.network.inputs
    theirs = Inputs.of(ours.visible(task.observation_space))
    ours.batch_shape(theirs.example())
    for known, shown in zip(ours.spaces, theirs.spaces, strict=True):
        if (
            isinstance(known, Indices)
            and isinstance(shown, Indices)
            and (shown.limits > known.limits).any()
        ):
            raise InputError(f"policy observes {known}, but {task.name} shows {shown}.")
    if not _same_actions(policy.action_space, actions_of(task)):
        raise InputError(
            f"policy acts in {policy.action_space}, but {task.name} needs {task.action_space}."
        )
    key = loop.key_of_seed(np.uint32(checked("seed", seed, "int", SEED)))
    policy = policy.replace(action_space=actions_of(task))
    return policy, task, checked_episodes(episodes, task), key


def _same_actions(ours: Space, theirs: Space) -> bool:
    """The task says whether a box's numbers are whole, and how its bounds are rounded."""
    if isinstance(ours, Box) and isinstance(theirs, Box) and ours.shape == theirs.shape:
        return np.allclose([ours.low, ours.high], [theirs.low, theirs.high], rtol=1e-6, atol=0)
    return ours == theirs


def checked_episodes(episodes: Any, task: Task) -> int:
    """Every episode's start is held at once."""
    episodes = within("episodes", episodes, EPISODES)
    if episodes * 4 * (nbytes(step_shapes(task)) + 64) > host_memory():
        raise InputError(f"{episodes:,} episodes need more memory than is free. Lower episodes.")
    return episodes


def evaluate(
    policy: Policy | LanguageModel, task: Any, episodes: int = 128, seed: int = 0
) -> "pd.DataFrame":
    """Play deterministic episodes with a policy.

    Args:
        policy: A `Policy`, such as `result.policy()` returns.
        task: Anything that `make` takes.
        episodes: How many to play. A language model plays no row of its task twice.
        seed: Decides the episodes.

    Returns:
        A table with a row for each episode: its return, its length and the task's metrics.
    """
    import pandas as pd

    if isinstance(policy, LanguageModel):
        rows = evaluation.chosen_rows(task, checked("seed", seed, "int", SEED))
        rows = rows[: within("episodes", episodes, EPISODES)]
        return pd.DataFrame(evaluation.greedy(policy, task, rows).totals())
    policy, task, episodes, key = checked_play(policy, task, episodes, seed)
    totals = vec_env(task).call(lambda task: _play(task, policy, key, episodes))
    return pd.DataFrame(vec_env(task).tidied(jax.device_get(totals)))
