"""Run a policy on a task: to score it, or to record its episodes and replay them."""

import functools
import hashlib
import json
import time
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jaxtyping import Array

from jaxrl_course.catalog import registry
from jaxrl_course.core.errors import InputError
from jaxrl_course.core.settings import POSITIVE, check_type, checked
from jaxrl_course.core.trees import take
from jaxrl_course.core.types import FROM_POLICY, Key, Tree
from jaxrl_course.envs.check import check_indices, check_shapes, check_values
from jaxrl_course.envs.spaces import Discrete
from jaxrl_course.envs.task import Task, reset_task, step_task
from jaxrl_course.experiment import loop
from jaxrl_course.experiment.definition import SEED
from jaxrl_course.experiment.describe import NotStored, describe, rebuild
from jaxrl_course.networks.inputs import Inputs
from jaxrl_course.networks.policy import Policy
from jaxrl_course.rollout.episodes import episode_keys, play_new, task_keys
from jaxrl_course.storage.dataset import Dataset
from jaxrl_course.storage.folder import versions
from jaxrl_course.storage.migrations import upgrade_description

if TYPE_CHECKING:
    import pandas as pd

_BATCH = 256  # episodes recorded at once, which bounds the memory for their padding


def check_task(task: Any) -> None:
    """Raise a ValueError that names what is wrong with a task: its shapes, then random play."""
    task = registry.make(task)
    check_shapes(task)
    check_values(task)


def _prepare(policy: Policy, task: Any, episodes: int, seed: int) -> tuple[Task, int, Key]:
    check_type("policy", policy, Policy, "an rl.Policy, such as result.policy() returns")
    task = registry.make(task)
    check_shapes(task)
    check_indices(task)
    ours, theirs = policy.network.inputs, Inputs.of(task.observation_space)
    ours.batch_shape(theirs.example())
    for known, shown in zip(ours.spaces, theirs.spaces, strict=True):
        if isinstance(known, Discrete) and isinstance(shown, Discrete) and shown.n > known.n:
            raise InputError(f"policy observes {known}, but {task.name} shows {shown}.")
    if policy.action_space != task.action_space:
        raise InputError(
            f"policy acts in {policy.action_space}, but {task.name} needs {task.action_space}."
        )
    return (
        task,
        checked("episodes", episodes, "int", POSITIVE),
        _key(checked("seed", seed, "int", SEED)),
    )


def _key(seed: int) -> Key:
    return jax.random.key(np.uint32(seed), impl="threefry2x32")


def evaluate(policy: Policy, task: Any, episodes: int = 128, seed: int = 0) -> "pd.DataFrame":
    """One row for each deterministic episode: its return, its length and the task's measures."""
    import pandas as pd

    task, episodes, key = _prepare(policy, task, episodes, seed)
    totals = jax.jit(loop.evaluate_policy, static_argnums=3)(task, policy, key, episodes)
    return pd.DataFrame(jax.device_get(totals))


@jax.jit(static_argnums=(3, 4))
def _play(task: Task, policy: Policy, key: Key, count: int, explore: bool) -> Tree:
    played = play_new(task, policy, key, count, 64, explore=explore, record=True)
    steps, valid = played.steps, played.valid
    log_prob = policy.head.log_prob(steps.output, steps.action) if explore else 0 * steps.reward
    fields = {
        "obs": steps.obs,
        "action": policy._to_task(steps.action),
        "reward": steps.reward,
        "next_obs": steps.next_obs,
        "log_prob": log_prob,
        "from_policy": valid & (steps.info.get(FROM_POLICY, 1) > 0),
    }
    numbers = jax.tree.leaves((steps.obs, steps.output, steps.reward, steps.next_obs))
    sound = [jax.numpy.isfinite(x).reshape(*valid.shape, -1).all(-1) for x in numbers]
    kept = valid & jax.numpy.cumprod(jax.numpy.stack(sound).all(0), 0).astype(bool)
    reason = jax.numpy.where((kept != valid).any(0), 2, steps.truncated.any(0))
    return jax.tree.map(lambda x: x.swapaxes(0, 1), (fields, kept)), reason


def record(
    policy: Policy,
    task: Any,
    episodes: int = 128,
    seed: int = 0,
    *,
    deterministic: bool = False,
    epsilon: float | None = None,
    policy_version: str | None = None,
    reward_version: str | None = None,
) -> Dataset:
    """Log a policy's episodes, with all that is needed to learn from them or replay them.

    With `epsilon`, a discrete policy takes its best action but for that share of random ones.
    The versions default to hashes of the policy and of the task's settings. An episode that
    meets a NaN is kept up to that step, and its stop reason is "failed".
    """
    task, episodes, key = _prepare(policy, task, episodes, seed)
    if epsilon is not None:
        policy = policy._with_epsilon(epsilon)
    described, size, parts = describe(task, {}), min(episodes, _BATCH), []
    play = _play.lower(
        run_task := loop.task_of_run(task, key), policy, key, size, not deterministic
    ).compile()
    for batch, start in enumerate(range(0, episodes, size)):
        began = time.perf_counter()
        played = jax.device_get(play(run_task, policy, jax.random.fold_in(key, 4 + batch)))
        seconds = time.perf_counter() - began
        share = seconds / max(played[0][1].sum(), 1)
        (fields, kept), reason = take(played, slice(episodes - start))
        length = kept.sum(1).astype(np.int32)
        each = {
            "length": length,
            "stop_reason": reason.astype(np.int32),
            "seconds": np.float32(share) * length.astype(np.float32),
        }
        parts.append(Dataset(**take(fields, kept), **each))
    source = {
        "episodes": episodes,
        "task": described,
        "task_version": versions()["gymnax" if "gymnax" in described else "jaxrl-course"],
        "seed": int(seed),
        "policy_version": policy_version
        or _digest([np.asarray(x).tolist() for x in jax.tree.leaves(policy.network)]),
        "sampling": {
            "deterministic": deterministic,
            "head": "EpsilonGreedy" if epsilon is not None else type(policy.head).__name__,
            **describe(policy.head, {})["settings"],
        },
        "reward_version": reward_version or _digest(described),
        "jax_version": jax.__version__,
    }
    return Dataset.concatenate(parts).replace(notes=json.dumps([source]))


def _digest(data: Any) -> str:
    return hashlib.sha256(json.dumps(data).encode()).hexdigest()[:12]


def recorded_task(source: dict[str, Any], task: Any = None) -> Task:
    """`task` if it is given, and else the one that a dataset's source names."""
    if task is not None:
        return registry.make(task)
    try:
        return rebuild(upgrade_description(source["task"]), {}, [])
    except (NotStored, KeyError):
        raise InputError(
            "These episodes come from your own task or logs: pass the task in."
        ) from None


def replay_records(dataset: Dataset, task: Any = None) -> Dataset:
    """Take the recorded actions again, from the recorded seeds.

    The result equals `dataset`, to rounding, if the task is unchanged. Pass a task with another
    reward to score the same behaviour under it.
    """
    if not dataset.sources or any("seed" not in source for source in dataset.sources):
        raise InputError("Only episodes made by rl.record can be replayed: these have no seed.")
    kept = np.arange(dataset.length.max()) < dataset.length[:, None]
    actions = np.zeros((*kept.shape, *dataset.action.shape[1:]), dataset.action.dtype)
    actions[kept] = dataset.action
    parts, first = [], 0
    for source in dataset.sources:
        key, stop = _key(source["seed"]), first + source["episodes"]
        run_task = loop.task_of_run(recorded_task(source, task), key)
        for batch, start in enumerate(range(first, stop, _BATCH)):
            rows = slice(start, min(start + _BATCH, stop))
            again = _replay(run_task, actions[rows], jax.random.fold_in(key, 4 + batch))
            parts.append(take(jax.device_get(again), kept[rows]))
        first = stop
    obs, reward, next_obs = jax.tree.map(lambda *x: np.concatenate(x), *parts)
    return dataset.replace(obs=obs, reward=reward, next_obs=next_obs)


@jax.jit
def _replay(task: Task, actions: Array, key: Key) -> Tree:
    reset_keys, keys = episode_keys(key, len(actions))

    def step(carry: Tree, action: Array) -> tuple[Tree, Tree]:
        state, obs, clock = carry
        state, seen = jax.vmap(functools.partial(step_task, task))(
            state, action, task_keys(keys, clock)
        )
        return (state, seen.obs, clock + 1), (obs, seen.reward, seen.obs)

    first = (
        *jax.vmap(functools.partial(reset_task, task))(reset_keys),
        np.zeros(len(actions), np.int32),
    )
    return jax.tree.map(
        lambda x: x.swapaxes(0, 1), jax.lax.scan(step, first, actions.swapaxes(0, 1))[1]
    )
