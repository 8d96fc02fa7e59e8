"""`Result.diagnose`: gather what is known of each run, and tabulate what is wrong with them."""

import contextlib
import functools
import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_course.agents.agent import Agent
from jaxrl_course.agents.heuristics import Heuristic
from jaxrl_course.agents.on_policy.actor_critic import ActorCriticAgent
from jaxrl_course.agents.tabular.sarsa import TD
from jaxrl_course.analysis.symptoms import Curve, RandomPlay, Record, Score, findings, late
from jaxrl_course.backends import lapack
from jaxrl_course.compiled import loop
from jaxrl_course.core.errors import InputError, SimulatorError
from jaxrl_course.core.types import Arrays, Key
from jaxrl_course.envs.task import Task, actions_of
from jaxrl_course.envs.vec_env import vec_env
from jaxrl_course.experiment.snapshot import EVALUATION, LOG_COUNT, LOG_MEAN, Snapshot
from jaxrl_course.experiment.spec import Experiment
from jaxrl_course.language.chat import LanguageTask
from jaxrl_course.networks.inputs import Inputs
from jaxrl_course.networks.tables import Constant
from jaxrl_course.ops.moments import Moments
from jaxrl_course.policies.policy import Policy
from jaxrl_course.rollout.envs import LENGTH, RETURN
from jaxrl_course.rollout.episodes import play_new

if TYPE_CHECKING:
    import pandas as pd

COLUMNS = ["runs", "problem", "evidence", "advice"]
_RANDOM_STEPS = 2**15  # about as many as random actions take, in 32 to 4,096 episodes


def diagnose(experiment: Experiment, snapshots: Sequence[Snapshot]) -> "pd.DataFrame":
    """A row for each sweep setting and problem, with the evidence of its first run."""
    import pandas as pd

    records, baselines = {}, _Baselines(experiment)
    for snapshot in snapshots:
        steps, diverged_at = snapshot.steps, snapshot.diverged_at
        for i, run in enumerate(snapshot.runs):
            arrays = {name: x[i] for name, x in snapshot.arrays.items()}
            records[run] = _record(experiment, run, arrays, steps[i], diverged_at[i], baselines)
    rows: dict[tuple[int, str], list[Any]] = {}
    for run, record in sorted(records.items()):
        for problem, evidence, advice in findings(record):
            first = [[], problem, f"Run {run}: {evidence}", advice]
            rows.setdefault((run // len(experiment.seeds), problem), first)[0].append(run)
    return pd.DataFrame(list(rows.values()), columns=COLUMNS)


def in_words(table: "pd.DataFrame", runs: int) -> str:
    """The table as paragraphs, for a terminal."""
    lines = []
    for which, problem, evidence, advice in table.itertuples(index=False):
        listed = ", ".join(map(str, which[:8])) + ", ..." * (len(which) > 8)
        lines.append(f"Problem in {len(which)} of {runs} runs ({listed}): {problem}.")
        lines += [textwrap.indent(textwrap.fill(x, 96), "  ") for x in (evidence, advice)]
    return "\n".join(lines)


def _record(
    experiment: Experiment,
    run: int,
    arrays: Arrays,
    steps: int,
    diverged_at: float,
    baselines: "_Baselines",
) -> Record:
    agent, task = experiment.variant(run)
    names = [name.removeprefix(LOG_MEAN) for name in arrays if name.startswith(LOG_MEAN)]
    curves = {x: arrays[LOG_MEAN + x][arrays[LOG_COUNT + x] > 0].astype(float) for x in names}
    evaluation = training = random = None
    if EVALUATION + RETURN in arrays:
        evaluation = Score(float(arrays[EVALUATION + RETURN]), experiment.eval_episodes)
    if len(returns := curves.get(RETURN, np.zeros(0))):
        training = Score(late(returns), steps / 10 / max(1, late(curves.get(LENGTH, np.ones(1)))))
    if isinstance(task, LanguageTask):  # No policy of random tokens is worth comparing with.
        known = agent.settings(), curves, diverged_at, evaluation, training
        return Record(*known, None, True, 0, None, answers_differ=task._answers_differ)
    scores = [x.mean for x in (evaluation, training) if x]
    improves = not isinstance(agent, Heuristic | TD)  # These keep one policy by design.
    improves &= agent.settings().get("cost_limit") is None  # Random actions ignore the limit.
    if scores and improves and math.isnan(diverged_at) and not _plainly_rose(returns, min(scores)):
        random = baselines.of(run)
        length = arrays.get(EVALUATION + LENGTH, late(curves.get(LENGTH, np.zeros(0))))
        random = None if random and random.is_slower_than(min(scores), float(length)) else random
    return Record(
        settings=agent.settings(),
        curves=curves,
        diverged_at=diverged_at,
        evaluation=evaluation,
        training=training,
        random=random,
        on_policy=isinstance(agent, ActorCriticAgent),
        continuous=actions_of(task).dimensions,
        possible_values=_possible_values(agent, task, arrays, curves),
    )


def _plainly_rose(returns: Curve, score: float) -> bool:
    """It tripled its first return, or halved a loss. That saves compiling a random policy."""
    return bool(len(returns)) and score > max(3 * returns[0], returns[0] / 3)


class _Baselines:
    """Plays random actions on the runs' tasks, once for each task that differs."""

    def __init__(self, experiment: Experiment) -> None:
        self.experiment, self.found = experiment, {}

    def of(self, run: int) -> RandomPlay | None:
        """None if the task cannot be played, or may never end."""
        task, key = self.experiment.variant(run).task, loop.key_of_seed(0)
        own = loop.task_of_run(task, loop.key_of_seed(np.uint32(self.experiment.seed(run))))
        which = (
            tuple(np.asarray(x).tobytes() for x in jax.tree.leaves(own)),
            jax.tree.structure(own),
        )
        if which not in self.found:
            self.found[which] = None
            with contextlib.suppress(InputError, SimulatorError):
                self.found[which] = _random_play(own, key) if task._has_time_limit else None
        return self.found[which]


def _random_play(task: Task, key: Key) -> RandomPlay:
    most = 64 if vec_env(task).auto_resets else 4096  # A simulator's reset may take long.
    episodes = int(np.clip(_RANDOM_STEPS // task.max_steps_in_episode, 32, most))
    totals = jax.device_get(vec_env(task).call(lambda task: _play_randomly(task, key, episodes)))
    returns = totals[RETURN].astype(float)
    return RandomPlay(Score(returns.mean(), episodes), returns.std(), totals[LENGTH].mean())


@functools.partial(lapack.jit, static=(2,))
def _play_randomly(task: Task, key: Key, episodes: int) -> dict[str, Any]:
    """Uniform over the allowed choices, and normal with the bounds at one standard deviation."""
    space = actions_of(task)
    zeros = jnp.zeros(space.outputs + space.dimensions)
    network = Constant(inputs=Inputs.of(task.observation_space), scores=zeros)
    policy = Policy(network=network, head=space.distribution(), action_space=space)
    return play_new(task, policy, key, episodes, vec_env(task).envs_to_play(), explore=True).totals


def _possible_values(
    agent: Agent, task: Task, arrays: Arrays, curves: Mapping[str, Curve]
) -> tuple[float, float] | None:
    """The range of discounted sums of the rewards that were seen, as the critic learns them.

    It is unknown where the critic learns other rewards too: relabelled ones, or a subclass's.
    """
    settings = agent.settings()
    ours = type(agent).__module__.startswith("jaxrl_course.")
    if "q_value" not in curves or not ours or settings.get("hindsight"):
        return None
    if "dataset" in settings:
        rewards = np.asarray(settings["dataset"].reward, float)
    else:
        rewards = arrays["state.lanes.reward_range"].astype(float)
        rewards = rewards[rewards[:, 0] <= rewards[:, 1]]
    if not rewards.size:
        return None
    if "state.reward_scaler.moments.count" in arrays:
        moments = Moments._make(arrays[f"state.reward_scaler.moments.{x}"] for x in Moments._fields)
        rewards = rewards / float(moments.root_mean_square)
    rewards = rewards * settings["reward_scale"]
    soft = curves["temperature"] * curves["entropy"] if "temperature" in curves else np.zeros(0)
    low, high = (
        extreme(rewards, initial=0) + extreme(soft, initial=0) for extreme in (np.min, np.max)
    )
    gamma = settings["gamma"]
    horizon = 1 / (1 - gamma) if gamma < 1 else task.max_steps_in_episode
    return low * horizon, high * horizon
