"""Batches of matrices must not leave all of XLA's threads waiting for each other.

Each script has a process of its own, so that a deadlock is only a time-out.
"""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl_course.backends import lapack

SCRIPT = """
import jaxrl_course as rl
import flax.linen as nn, jax, jax.numpy as jnp
from jaxrl_course.bench.throughput import random_policy

class Springs(rl.Task):
    action_space = rl.Discrete(2)

    def reset(self, key):
        return jnp.eye(30) * (2 + jax.random.uniform(key)), jnp.zeros(1)

    def step(self, state, action, key):
        roots = sum(jnp.linalg.cholesky(state * k + jnp.eye(30)) for k in (1, 2))
        return roots, rl.TimeStep(roots[0, :1], 1.0)

class Orthogonal(nn.Module):
    @nn.compact
    def __call__(self, x):
        for _ in range(3):
            x = nn.tanh(nn.Dense(64, kernel_init=nn.initializers.orthogonal())(x))
        return x

def train(agent, task, seeds):
    assert rl.run(agent.replace(epochs=1), task, 4096, seeds, eval_episodes=0).finished
"""


@pytest.mark.parametrize(
    "call",
    [
        "train(rl.PPO(hidden=(), num_envs=256), Springs(), 2)",
        "train(rl.PPO(hidden=(), num_envs=256), Springs(), 1)",
        "rl.evaluate(random_policy(Springs()), Springs(), 64)",
        "train(rl.PPO(network=Orthogonal(), num_envs=4), 'GridWorld-v0', 32)",
    ],
    ids=["seeds", "one run over the devices", "an evaluation", "orthogonal weights"],
)
def test_it_does_not_deadlock(call):
    subprocess.run([sys.executable, "-c", SCRIPT + call], check=True, timeout=300)


@pytest.mark.parametrize(
    "routine", [jnp.linalg.qr, jnp.linalg.inv, jnp.linalg.cholesky, jnp.linalg.eigvalsh]
)
def test_parts_give_what_each_matrix_gives(routine):
    x = np.random.default_rng(0).normal(size=(3, 5, 16, 16)).astype(np.float32)
    x = x @ x.swapaxes(-1, -2) + 16 * np.eye(16, dtype=np.float32)
    lowered = lapack.lower(jax.jit(routine).trace(x), "cpu")
    assert "while" in lowered.as_text()
    expected = getattr(np.linalg, routine.__name__)(x)
    for ours, theirs in zip(*map(jax.tree.leaves, (lowered.compile()(x), expected)), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-4)
