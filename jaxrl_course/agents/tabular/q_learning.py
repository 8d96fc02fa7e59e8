"""One-step control that needs no next action: Q-learning and its relatives."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrl_course.agents.agent import Clock, State
from jaxrl_course.agents.tabular.table import TabularAgent, nudge
from jaxrl_course.backends import random
from jaxrl_course.backends.kernels import pick
from jaxrl_course.core.settings import Rule, setting
from jaxrl_course.core.types import Key, Metrics, Transition
from jaxrl_course.envs.task import Task
from jaxrl_course.networks.policy import Policy, masked
from jaxrl_course.ops import distributions, exploration
from jaxrl_course.ops.returns import td_target


def expected_value(head: Any, q: Float[Array, "*batch A"]) -> Float[Array, "*batch"]:
    return (head.probs(q) * jnp.where(distributions.allowed(q), q, 0.0)).sum(-1)


class QLearning(TabularAgent):
    """Bootstraps from the best next action (Watkins, 1989)."""

    def step(self, task: Task, state: State, key: Key, clock: Clock) -> tuple[State, Metrics]:
        step_key, learn_key = random.fan_out(key, (2,))
        explorer = self.explorer(task, state, clock)
        state, step, metrics = self.collect(task, state, explorer, step_key)
        state, error = self.learn(task, state, step, explorer.head, learn_key, clock)
        return state, metrics | {"td_error": jnp.abs(error)}

    def next_value(self, head: distributions.Head, q: Float[Array, "A"]) -> Array:
        return q.max()

    def learn(
        self,
        task: Task,
        state: State,
        step: Transition,
        head: distributions.Head,
        key: Key,
        clock: Clock,
    ) -> tuple[State, Array]:
        table = self.table(task, state.params)
        next_value = self.next_value(head, masked(table(step.next_obs)[0], step.next_obs))
        target = td_target(step.reward, step.discount(self.gamma), next_value)
        rate = self.step_size(clock)
        weights, error = nudge(state.params, table.rows(step.obs), step.action, target, rate)
        return state._replace(params=weights), error


class ExpectedSARSA(QLearning):
    """Bootstraps from the mean over the exploring policy's next actions."""

    def next_value(self, head: distributions.Head, q: Float[Array, "A"]) -> Array:
        return expected_value(head, q)


class DoubleQLearning(QLearning):
    """Two tables: one picks the next action and the other values it (van Hasselt, 2010)."""

    def init(self, task: Task, key: Key) -> State:
        return self.start(task, State(jnp.stack([self.new_weights(task)] * 2)), key)

    def policy(self, task: Task, state: State) -> Policy:
        return super().policy(task, state._replace(params=state.params.mean(0)))

    def learn(
        self,
        task: Task,
        state: State,
        step: Transition,
        head: distributions.Head,
        key: Key,
        clock: Clock,
    ) -> tuple[State, Array]:
        noise = random.uniform(key, (task.action_space.n + 1,))
        learner = (noise[0] < 0.5).astype(jnp.int32)
        ours, other = (self.table(task, state.params[i]) for i in (learner, 1 - learner))
        best = exploration.EpsilonGreedy().sample(
            masked(ours(step.next_obs)[0], step.next_obs), noise
        )
        target = td_target(
            step.reward, step.discount(self.gamma), pick(other(step.next_obs)[0], best)
        )
        rate = self.step_size(clock)
        weights, error = nudge(ours.weights, ours.rows(step.obs), step.action, target, rate)
        return state._replace(params=state.params.at[learner].set(weights)), error


class DynaQ(QLearning):
    """Q-learning that also replays the last outcome of random state-action pairs it has tried."""

    planning_steps: int = setting(
        10,
        "Replayed updates after each real one.",
        Rule(lambda n: 0 <= n < 2**31, "0 or more, and below 2**31"),
    )

    def init(self, task: Task, key: Key) -> State:
        state = super().init(task, key)
        example = self.example_step(task, state)
        pairs = state.params.size
        model = {
            "outcomes": jax.tree.map(lambda x: jnp.zeros((pairs, *x.shape), x.dtype), example),
            "slot": jnp.full(state.params.shape, -1),  # where each pair's outcome is kept
            "known": jnp.zeros((), jnp.int32),
        }
        return state._replace(extra=model)

    def learn(
        self,
        task: Task,
        state: State,
        step: Transition,
        head: distributions.Head,
        key: Key,
        clock: Clock,
    ) -> tuple[State, Array]:
        model, pair = state.extra, (self.table(task).rows(step.obs)[0], step.action)
        new = model["slot"][pair] < 0
        slot = jnp.where(new, model["known"], model["slot"][pair])
        outcomes = jax.tree.map(
            lambda a, x: a.at[slot].set(x), model["outcomes"], step.essentials()
        )
        model = {
            "outcomes": outcomes,
            "slot": model["slot"].at[pair].set(slot),
            "known": model["known"] + new,
        }

        def replay(bare: State, slot: Array) -> tuple[State, Array]:
            remembered = jax.tree.map(lambda x: x[slot], outcomes)
            return QLearning.learn(self, task, bare, remembered, head, key, clock)

        slots = jnp.append(slot, random.integers(key, (self.planning_steps,), model["known"]))
        bare, errors = jax.lax.scan(replay, State(state.params), slots)
        return state._replace(params=bare.params, extra=model), errors[0]
