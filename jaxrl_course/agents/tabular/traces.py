"""Learning from a step once what follows it is known: over n steps, or with a trace."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxrl_course.agents.agent import Clock, State
from jaxrl_course.agents.tabular.table import nudge
from jaxrl_course.core.errors import InputError
from jaxrl_course.core.trees import take
from jaxrl_course.core.types import Mean, Metrics, Transition
from jaxrl_course.envs.task import Task
from jaxrl_course.ops.returns import n_step, td_target


def validate(agent: Any) -> None:
    if agent.n_steps > 1 and agent.trace_lambda is not None:
        raise InputError("n_steps above 1 and trace_lambda are alternatives: set one.")


def start(agent: Any, task: Task, state: State) -> State:
    example = agent.example_step(task, state)
    waiting = jax.tree.map(lambda x: jnp.zeros((agent.n_steps, *x.shape), x.dtype), example)
    trace = None if agent.trace_lambda is None else jnp.zeros_like(state.params)
    return state._replace(extra={"waiting": waiting, "trace": trace})


def learn(
    agent: Any,
    task: Task,
    state: State,
    newest: Transition,
    next_value: Callable[[Transition, Array], Array],
    clock: Clock,
    replacing: bool = False,
) -> tuple[State, Metrics]:
    """Queue `newest`, and learn from the step that has waited for `n_steps`.

    `next_value` is given the last step that is summed, and the action taken after it.
    """
    window, trace = state.extra["waiting"], state.extra["trace"]
    later = jax.tree.map(
        lambda a, x: jnp.concatenate([a[1:], x[None]]), window, newest.essentials()
    )

    reward, discount, last = n_step(window.reward, window.discount(agent.gamma), window.done)
    last = last if agent.n_steps > 1 else 0
    target = td_target(reward, discount, next_value(take(window, last), later.action[last]))
    ready = clock.iteration >= agent.n_steps
    rate = agent.step_size(clock) * ready

    oldest = take(window, 0)
    rows = agent.table(task).rows(oldest.obs)
    column = oldest.action if state.params.shape[1] > 1 else 0  # State values have one column.
    weights, error = nudge(state.params, rows, column, target, rate)
    if trace is not None:
        cells = trace.at[rows, column]
        trace = (cells.set(1.0) if replacing else cells.add(1.0)) * ready
        weights = state.params + rate * error / len(rows) * trace
        trace *= agent.gamma * agent.trace_lambda * ~oldest.done
    state = state._replace(params=weights, extra={"waiting": later, "trace": trace})
    return state, {"td_error": Mean(jnp.where(ready, jnp.abs(error), 0.0), ready)}
