"""Which parts of an agent's state its policy is made of."""

import jax

from jaxrl_course.agents.agent import Agent, State, without_bulk
from jaxrl_course.core.types import Tree
from jaxrl_course.envs.task import Task
from jaxrl_course.experiment import loop
from jaxrl_course.experiment.sizes import state_shapes


def acting_fields(agent: Agent, task: Task) -> list[str]:
    """The parameters and the normaliser, and whatever else a user's own `policy` reads."""

    def policy(state: State) -> Tree:
        return agent.policy(loop.task_of_run(task, jax.random.key(0)), state)

    state = without_bulk(state_shapes(agent, task))
    traced = jax.make_jaxpr(policy)(state).jaxpr
    read = {id(x) for x in (*traced.outvars, *(x for step in traced.eqns for x in step.invars))}
    is_read = jax.tree.structure(state).unflatten(id(x) in read for x in traced.invars)
    return [
        name
        for name, flags in is_read._asdict().items()
        if name in ("params", "normalizer") or any(jax.tree.leaves(flags))
    ]
