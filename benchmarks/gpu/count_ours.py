"""Print the counts for one case: a workload or an agent, then `run` or `train`, then the cards."""

import gc
import json
import sys
from typing import Any

import jaxrl_course as rl  # isort: skip

import card
import flax.linen as nn
import jax
from agents import agent_for
from workloads import MENAGERIE, WORKLOADS, sized

from jaxrl_course.agents.tabular.bandits import BanditAgent
from jaxrl_course.agents.tabular.table import TabularAgent
from jaxrl_course.backends.hardware import ACCELERATOR
from jaxrl_course.bench.throughput import random_policy
from jaxrl_course.compiled import memory
from jaxrl_course.experiment.spec import Experiment

ITERATIONS = 50_000  # so many that starting and warming up count for nothing
SEEDS, TABULAR_SEEDS = 256, 4096
LARGE = 2**21  # numbers in a replay buffer or its priorities, on one card
ROBOT = "ppo:Go1"  # its accelerator preset, with the randomiser
OWN_TASK = {
    "dqn:hindsight": "BitFlip-v0",
    "ppo:image": "Breakout-MinAtar",
    "sac:own-critic": "Pendulum-v1",
    "simba": "Pendulum-v1",
    "dpo": "Tokens-v0",
    "grpo": "Tokens-v0",
    "linear-sarsa": "MountainCar-v0",
    "ippo": "MatrixGame-v0",
    "mappo": "MatrixGame-v0",
    "linucb": "Recommend-v0",
    "mpc": "Pendulum-v1",
    "options": "FourRooms-v0",
    "nearest-order": "Warehouse-v0",
    "round-robin": "Routing-v0",
    "shortest-queue": "Routing-v0",
}


class Wide(nn.Module):
    """A user's network, far larger than the agent's `hidden` says."""

    @nn.compact
    def __call__(self, obs: jax.Array) -> jax.Array:
        return nn.relu(nn.Dense(64)(nn.relu(nn.Dense(4096)(obs))))


class Critic(nn.Module):
    @nn.compact
    def __call__(self, obs: jax.Array, action: jax.Array) -> jax.Array:
        return nn.Dense(1)(nn.swish(nn.Dense(64)(jax.numpy.concatenate([obs, action], -1))))


class Curious(rl.DQN):
    """A bonus that is scored anew for each replayed step."""

    def bonus_for(self, task: Any, state: Any, steps: Any) -> jax.Array:
        return ((steps.next_obs - steps.obs) ** 2).sum(-1)


VARIANTS = {
    "dqn:bonus": {},
    "dqn:hindsight": {"hindsight": 4},
    "sac:own-critic": {"critic_network": Critic(), "critics": 3},
    "td3:layer-norm": {"layer_norm": True},
    "ppo:own-critic": {"critic_network": Wide()},
    "pqn:recurrent": {"recurrent": True},
    "dqn:quantile": {"distribution": "quantile", "atoms": 200, "batch_size": 512},
    "dqn:retrace": {"retrace_lambda": 0.9, "n_steps": 4},
    "dqn:quarter": {"updates_per_step": 0.25},
    "td3:one-update": {"updates_per_step": 1},
    "ppo:target-kl": {"target_kl": 0.02},
    "ppo:recurrent": {"recurrent": True},
    "ppo:own-network": {"network": Wide()},
    "ppo:image": {},
    ROBOT: {},
}


def case(name: str) -> tuple[Any, Any, int]:
    """An agent, its task and a number of seeds."""
    if name in WORKLOADS:
        work = sized(name, "gpu")
        return agent_for(work), rl.make(work["env"]), work["seeds"]
    if name == ROBOT:
        task = rl.make("playground/Go1JoystickFlatTerrain", randomize=True, menagerie=MENAGERIE)
        return rl.preset("ppo", task, accelerator=True), task, 1
    agent = rl.preset(name.split(":")[0], **VARIANTS.get(name, {}))
    agent = Curious(**agent.settings()) if name == "dqn:bonus" else agent
    usual = "CartPole-v1" if rl.Discrete in agent.action_spaces else "Pendulum-v1"
    if isinstance(agent, BanditAgent | TabularAgent):
        usual = "Bandit-v0" if isinstance(agent, BanditAgent) else "GridWorld-v0"
    task = rl.make(OWN_TASK.get(name, usual))
    if "dataset" in agent.settings():
        agent = agent.replace(dataset=rl.record(random_policy(task), task, 64))
    return agent, task, TABULAR_SEEDS if agent.vectorize_runs else SEEDS


def in_train(agent: Any, task: Any, seeds: int) -> dict[str, float]:
    """As a user would write it, on a machine whose own device is a CPU."""
    steps = ITERATIONS * agent.steps_per_iteration(task)
    keys = jax.random.split(jax.random.key(0), seeds)
    compiled = card.over_seeds(lambda key: rl.train(agent, task, key, steps), keys)
    return card.per_iteration(compiled, ITERATIONS)


def in_run(agent: Any, task: Any, seeds: int, cards: int) -> dict[str, float]:
    """Launches are those of the long loop, and waits the most in any."""
    experiment = Experiment.of(agent, task, 1, seeds, None, 128, 100)
    with ACCELERATOR.in_use():
        program = experiment.program(0, seeds, card.cards(cards))
        planned = memory.planned_bytes(program) / 2**20
    each = {x: card.per_iteration(compiled, x.trips) for x, compiled in program.loops.items()}
    found = {what: max(x[what] for x in each.values()) for what in ("open_loops", "branches")}
    needed = max(x["mib"] for x in each.values())
    needed = max(
        needed, *(card.per_iteration(x, 1)["mib"] for x in (program.begin, program.evaluate))
    )
    buffers = [x.size // cards for x in jax.tree.leaves(program.template.state.replay)]
    large = [size for size in buffers if size >= LARGE]
    found["copies_replay"] = any(card.copies(x, n) for x in program.loops.values() for n in large)
    usual = each[program.plan.long]["launches"]
    return {"launches": usual, **found, "mib": needed, "planned_over_xla": planned / needed}


if __name__ == "__main__":
    gc.set_threshold(100_000, 50, 100)  # Tracing makes many objects, and little garbage.
    name, way, cards = sys.argv[1:]
    print(json.dumps(in_run(*case(name), int(cards)) if way == "run" else in_train(*case(name))))
