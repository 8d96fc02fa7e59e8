"""On-policy temporal-difference learning: SARSA, and TD prediction as its one-column case."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxrl_course.agents.agent import Clock, State
from jaxrl_course.agents.tabular.q_learning import expected_value
from jaxrl_course.agents.tabular.table import TabularAgent, nudge
from jaxrl_course.backends.kernels import pick
from jaxrl_course.core.errors import InputError
from jaxrl_course.core.settings import POSITIVE, UNIT, setting
from jaxrl_course.core.trees import take
from jaxrl_course.core.types import Key, Mean, Metrics, Transition
from jaxrl_course.envs.task import Task
from jaxrl_course.networks.policy import Policy, masked
from jaxrl_course.ops.returns import n_step, td_target


class SARSA(TabularAgent):
    """Bootstraps from the action really taken next, after `n_steps` rewards or with a trace."""

    n_steps: int = setting(1, "Rewards summed before bootstrapping.", POSITIVE)
    trace_lambda: float | None = setting(None, "Decay of an eligibility trace.", UNIT)

    replacing_traces: ClassVar[bool] = False

    def validate(self) -> None:
        if self.n_steps > 1 and self.trace_lambda is not None:
            raise InputError("n_steps above 1 and trace_lambda are alternatives: set one.")

    def init(self, task: Task, key: Key) -> State:
        state = super().init(task, key)
        example = self.example_step(task, state)
        waiting = jax.tree.map(lambda x: jnp.zeros((self.n_steps, *x.shape), x.dtype), example)
        trace = None if self.trace_lambda is None else jnp.zeros_like(state.params)
        return state._replace(extra={"waiting": waiting, "trace": trace})

    def step(self, task: Task, state: State, key: Key, clock: Clock) -> tuple[State, Metrics]:
        """A step waits until the action `n_steps` later is known, and is then learned from."""
        explorer = self.explorer(task, state, clock)
        state, newest, metrics = self.collect(task, state, explorer, key)
        window, trace = state.extra["waiting"], state.extra["trace"]
        later = jax.tree.map(
            lambda a, x: jnp.concatenate([a[1:], x[None]]), window, newest.essentials()
        )

        reward, discount, last = n_step(window.reward, window.discount(self.gamma), window.done)
        last = last if self.n_steps > 1 else 0
        next_value = self.next_value(task, state, explorer, take(window, last), later.action[last])
        ready = clock.iteration >= self.n_steps
        target, rate = td_target(reward, discount, next_value), self.step_size(clock) * ready

        oldest = take(window, 0)
        rows, column = self.table(task).rows(oldest.obs), self.column(oldest.action)
        weights, error = nudge(state.params, rows, column, target, rate)
        if trace is not None:
            cells = trace.at[rows, column]
            trace = (cells.set(1.0) if self.replacing_traces else cells.add(1.0)) * ready
            weights = state.params + rate * error / len(rows) * trace
            trace *= self.gamma * self.trace_lambda * ~oldest.done  # pyright: ignore[reportOperatorIssue]
        state = state._replace(params=weights, extra={"waiting": later, "trace": trace})
        return state, metrics | {"td_error": Mean(jnp.where(ready, jnp.abs(error), 0.0), ready)}

    def column(self, action: Array) -> Any:
        return action

    def next_value(
        self, task: Task, state: State, explorer: Policy, step: Transition, next_action: Array
    ) -> Array:
        q = masked(self.table(task, state.params)(step.next_obs)[0], step.next_obs)
        # After a time limit the next action belongs to another episode, so average instead.
        return jnp.where(step.truncated, expected_value(explorer.head, q), pick(q, next_action))


class TD(SARSA):
    """Predicts the state values of the random policy, in `state.params[:, 0]`: TD(0), n-step TD
    or TD(lambda). It explores and improves nothing, so `epsilon` has no effect.
    """

    def new_weights(self, task: Task, columns: int | None = None) -> Array:
        return super().new_weights(task, 1)

    def policy(self, task: Task, state: State) -> Policy:
        ties = jnp.zeros((len(state.params), task.action_space.n))
        return super().policy(task, state._replace(params=ties))

    def column(self, action: Array) -> Any:
        return 0

    def next_value(
        self, task: Task, state: State, explorer: Policy, step: Transition, next_action: Array
    ) -> Array:
        return self.table(task, state.params)(step.next_obs)[0][0]
