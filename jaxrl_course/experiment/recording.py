"""Log a policy's episodes as a dataset."""

import hashlib
import json
import time
from typing import Any

import jax
import numpy as np

from jaxrl_course.core.errors import InputError
from jaxrl_course.core.trees import take
from jaxrl_course.core.types import FROM_POLICY, Key, Tree
from jaxrl_course.envs.host.task import simulating
from jaxrl_course.envs.task import Task
from jaxrl_course.experiment import loop
from jaxrl_course.experiment.describe import describe
from jaxrl_course.experiment.evaluation import checked_play
from jaxrl_course.networks.policy import Policy
from jaxrl_course.rollout.episodes import play_new
from jaxrl_course.storage.dataset import Dataset
from jaxrl_course.storage.provenance import distribution_of, versions

BATCH = 256  # episodes recorded at once, which bounds the memory for their padding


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
    task, episodes, key = checked_play(policy, task, episodes, seed)
    if task._agent_axis:
        raise InputError(f"A dataset holds one agent's steps, but {task.name} has several agents.")
    if epsilon is not None:
        policy = policy._with_epsilon(epsilon)
    described, size, parts = describe(task, {}), min(episodes, BATCH), []
    run_task = loop.task_of_run(task, key)
    play = _play.lower(run_task, policy, key, size, not deterministic).compile()
    for batch, start in enumerate(range(0, episodes, size)):
        began = time.perf_counter()
        with simulating(run_task) as playing:
            played = jax.device_get(play(playing, policy, jax.random.fold_in(key, 4 + batch)))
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
    maker = distribution_of(task) or ("gymnax" if "gymnax" in described else "jaxrl-course")
    source = {
        "episodes": episodes,
        "task": described,
        "task_version": versions(maker)[maker],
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
