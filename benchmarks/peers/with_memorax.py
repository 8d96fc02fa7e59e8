"""Recurrent PPO in Memorax, with our networks' layers. Its layouts are those of `with_rejax.py`."""

import sys
import time
from typing import Any

import flax.linen as nn
import gymnax
import jax
import jax.numpy as jnp
import optax
from memorax.algorithms import PPO, PPOConfig
from memorax.networks import RNN, FeatureExtractor, Network, heads
from with_rejax import laid_out
from workloads import serve, sized

SIZE = 64


def algorithm_for(work: dict[str, Any]) -> Any:
    env, params = gymnax.make(work["env"])

    def network(head: nn.Module) -> nn.Module:
        layers = nn.Sequential((nn.Dense(SIZE), nn.tanh, nn.Dense(SIZE), nn.tanh))
        # Orthogonal weights call LAPACK, which can hang when each core is a device.
        cell = nn.GRUCell(SIZE, recurrent_kernel_init=nn.initializers.lecun_uniform())
        return Network(FeatureExtractor(layers), RNN(cell=cell), head)

    config = PPOConfig(
        name="ppo",
        num_envs=work["num_envs"],
        num_eval_envs=32,
        num_steps=work["rollout_length"],
        gamma=0.99,
        gae_lambda=0.95,
        num_minibatches=work["minibatches"],
        update_epochs=work["epochs"],
        normalize_advantage=True,
        clip_coef=0.2,
        clip_vloss=False,
        ent_coef=0.01,
        vf_coef=0.5,
    )
    adam = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(work["learning_rate"]))
    actor, critic = network(heads.Categorical(env.num_actions)), network(heads.VNetwork())
    return PPO(config, env, params, actor, critic, adam, adam)


def main(work: dict[str, Any], layout: str) -> None:
    algorithm, latest = algorithm_for(work), {}
    keys, began = jax.random.split(jax.random.PRNGKey(1000), work["seeds"]), time.perf_counter()
    function, shares = laid_out(
        lambda key: algorithm.train(*algorithm.init(key), work["steps"])[1], keys, layout
    )
    compiled = function.lower(shares).compile()

    def train() -> float:
        began = time.perf_counter()
        latest["state"] = jax.block_until_ready(compiled(shares))
        return time.perf_counter() - began

    def first_return(state: Any) -> jax.Array:
        steps = algorithm.evaluate(keys[0], state, algorithm.env_params.max_steps_in_episode)[1]
        return jnp.where(steps.done.cumsum(0) == steps.done, steps.reward, 0).sum(0).mean()

    def score() -> dict[str, Any]:
        state = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), jax.device_get(latest["state"]))
        returns = jax.jit(jax.vmap(first_return))(state).tolist()
        return {"returns": returns, "steps": int(state.step[0])}

    serve(time.perf_counter() - began, train, score)


if __name__ == "__main__":
    main(sized(sys.argv[1], jax.default_backend()), sys.argv[2])
