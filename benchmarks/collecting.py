"""What the rollout adds to an environment's own steps, what resets cost, and staggered envs."""

import statistics
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from engine import ratio, seconds

import jaxrl_course as rl
from jaxrl_course.backends.compiling import compile_program
from jaxrl_course.backends.hardware import Hardware
from jaxrl_course.backends.strategy import fast_paths
from jaxrl_course.bench import measure
from jaxrl_course.compiled.layout import is_native
from jaxrl_course.rollout.stream import stream

NUM_ENVS, LENGTH = 256, 32
# Rollouts in one timing: enough for every environment to end an episode.
ROLLOUTS = {"playground/CartpoleBalance": 32, "craftax/Craftax-Classic-Symbolic-v1": 8}


def bare_step(task: Any) -> Callable[..., Any]:
    """The library's own step for one environment: (state, action, key) -> (state, observation)."""
    if task.library == "craftax":
        return lambda state, action, key: task.env.step(key, state, action, task.params)[1::-1]

    def step(state: Any, action: Any, key: Any) -> Any:
        after = task.env.step(state, action)
        return after, after.obs

    return step


def beside_bare_steps(id: str, rollouts: int) -> dict[str, float]:
    """The bare side keeps nothing and never resets. Ours keeps every step, as training does.

    Both are compiled as a training program is.
    """
    task, agent = rl.make(id), rl.PPO(num_envs=NUM_ENVS, stagger_episodes=True)
    state = jax.jit(agent.init)(task, jax.random.key(0))
    policy, keys = agent.policy(task, state), jax.random.split(jax.random.key(1), rollouts)

    def bare(policy: rl.Policy, envs: Any, key: Any) -> Any:
        def step(carry: Any, key: Any) -> Any:
            act_key, step_key = jax.random.split(key)
            action = policy.act(carry[1], act_key)
            keys = jax.random.key_data(jax.random.split(step_key, NUM_ENVS))
            return jax.vmap(bare_step(task))(carry[0], action, keys), None

        first, keys = (envs.state, envs.obs), jax.random.split(key, LENGTH)
        state, obs = jax.lax.scan(step, first, keys)[0]
        return envs._replace(state=state, obs=obs), None

    def ours(policy: rl.Policy, envs: Any, key: Any) -> Any:
        envs, *kept = stream(task, policy, envs, key, LENGTH)
        return envs, kept

    def timing(rollout: Callable[..., Any]) -> Callable[[], float]:
        def several(policy: rl.Policy, envs: Any) -> Any:
            """In one program, as in training. A record that is read at all is written whole."""

            def one(envs: Any, key: Any) -> Any:
                envs, kept = rollout(policy, envs, key)
                return envs, jax.tree.map(lambda x: jnp.ravel(x)[-1:], kept)

            return jax.lax.scan(one, envs, keys)

        with fast_paths():
            lowered = jax.jit(several).lower(policy, state.lanes)
        where = {"platform": jax.default_backend(), "hardware": Hardware.current()}
        compiled = compile_program(lowered, brief=False, native=is_native(agent, task), **where)
        envs = [state.lanes]

        def play() -> Any:
            envs[0], kept = compiled(policy, envs[0])
            return envs[0], kept

        play()
        return lambda: measure.timed(play)[0]

    found = ratio(timing(bare), timing(ours), 21)
    return found | {"steps_per_second": rollouts * NUM_ENVS * LENGTH / found["second_seconds"]}


def collecting() -> dict[str, Any]:
    """Our speed over that of the library's vmapped step, with the same policy."""
    return {id: beside_bare_steps(id, rollouts) for id, rollouts in ROLLOUTS.items()}


class Settling(rl.Task):
    """A system of `size` numbers that takes `settle` steps before an episode of about 200."""

    size: int = 64
    settle: int = 0
    action_space = rl.Discrete(2)

    def move(self, x: Any, push: Any) -> Any:
        mixing = np.random.default_rng(0).normal(0, self.size**-0.5, (self.size, self.size))
        return jnp.tanh(1.5 * x @ mixing + 0.1 * push)

    def reset(self, key: Any) -> Any:
        x = jax.random.uniform(key, (self.size,))
        x = jax.lax.fori_loop(0, self.settle, lambda _, x: self.move(x, 0), x)
        return x, x[:4]

    def step(self, x: Any, action: Any, key: Any) -> Any:
        x = self.move(x, action)
        return x, rl.TimeStep(x[:4], x[0], jax.random.uniform(key) < 1 / 200)


def resets() -> dict[str, Any]:
    """The time to train with a reset of 50 steps, over that with a free one."""
    cases = {
        "PPO, 1 seed": (rl.PPO(), 131_072, 1),
        "PPO, 16 seeds": (rl.PPO(), 16_384, 16),
        "DQN, 1 seed": (rl.DQN(), 16_384, 1),
    }
    found = {}
    for label, (agent, *sizes) in cases.items():
        for size in (8, 64, 512):
            sides = [seconds(agent, Settling(size=size, settle=n), *sizes) for n in (50, 0)]
            found[f"{label}, size {size}"] = ratio(*sides, 3)
    return found


def stagger() -> dict[str, Any]:
    """PPO's preset for CartpoleSwingup on four seeds, with half of its steps."""
    task, found = "playground/CartpoleSwingup", {}
    for label, staggered in (("in step", False), ("staggered", True)):
        agent = rl.preset("ppo", task, stagger_episodes=staggered)
        steps = rl.preset_steps("ppo", task) // 2
        returns = rl.run(agent, task, steps, range(3000, 3004), eval_episodes=16).returns.tolist()
        found[label] = {"median": statistics.median(returns), "returns": returns}
    return found
