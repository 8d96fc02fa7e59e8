"""A workload in rejax, in the layout that the second argument names. It needs rejax's environment.

`vmap` is what its README shows, and leaves the cores to XLA's threads. A number gives each device
its share of the seeds through `pmap`, and that many at a time through `vmap`; 0 is all of them.
"""

import functools
import sys
import time
from typing import Any

import jax
import optax
import rejax
from rejax.evaluate import evaluate
from workloads import serve, sized

# configs/gymnax/cartpole.yaml in rejax's repository
SHIPPED = {
    "agent_kwargs": {"activation": "tanh"},
    "num_envs": 5,
    "num_steps": 100,
    "num_epochs": 5,
    "num_minibatches": 5,
    "learning_rate": 7.5e-4,
    "max_grad_norm": 0.5,
    "total_timesteps": 100_000,
}
# Our preset for CartPole-v1, with PPO's defaults where it is silent.
TUNED = {
    "agent_kwargs": {"activation": "tanh", "hidden_layer_sizes": (32,)},
    "num_envs": 16,
    "num_steps": 64,
    "num_epochs": 2,
    "num_minibatches": 4,
    "learning_rate": optax.linear_schedule(2e-2, 0, 48 * 2 * 4),
    "gamma": 0.995,
    "gae_lambda": 0.98,
    "max_grad_norm": 0.5,
    "normalize_rewards": True,
    "reward_normalization_discount": 0.995,
    "total_timesteps": 49_152,
}
THEIR_NAMES = {
    "num_envs": "num_envs",
    "rollout_length": "num_steps",
    "epochs": "num_epochs",
    "updates_per_step": "num_epochs",
    "minibatches": "num_minibatches",
    "batch_size": "batch_size",
    "buffer_size": "buffer_size",
    "warmup_steps": "fill_buffer",
    "learning_rate": "learning_rate",
    "steps": "total_timesteps",
}


def configure(work: dict[str, Any]) -> dict[str, Any]:
    if work.get("preset"):
        return TUNED if work.get("tuned") else SHIPPED
    config = {theirs: work[ours] for ours, theirs in THEIR_NAMES.items() if ours in work}
    size = {"hidden_layer_sizes": work["hidden"]} if "hidden" in work else {}
    network = {"activation": work["activation"], **size}
    return (
        config
        | {
            "ppo": {"agent_kwargs": network, "max_grad_norm": 0.5},
            "dqn": {
                "agent_kwargs": network,
                "target_update_freq": 256,
                "polyak": 0.0,
                "exploration_fraction": 0.3,
            },
            "sac": {"agent_kwargs": network, **size, "polyak": 0.96},
            "pqn": {"td_lambda": 0.8, "exploration_fraction": 0.3, "max_grad_norm": 10.0},
            "td3": {
                "actor_kwargs": network,
                "critic_kwargs": dict(network),
                "polyak": 0.92,
                "exploration_noise": 0.4,
            },
        }[work["agent"]]
    )


def laid_out(train: Any, keys: jax.Array, layout: str) -> tuple[Any, jax.Array]:
    """A function of the keys, and the keys. Both have the devices as their first axis."""
    if layout == "vmap":
        return jax.jit(jax.vmap(jax.vmap(train))), keys[None]
    block = None if layout == "1" else int(layout)
    on_device = functools.partial(jax.lax.map, train, batch_size=block)
    devices = max(n for n in range(1, jax.device_count() + 1) if len(keys) % n == 0)
    return jax.pmap(on_device), keys.reshape(devices, -1, 2)


def algorithm_for(work: dict[str, Any]) -> Any:
    config = configure(work)
    algorithm = rejax.get_algo(work["agent"]).create(
        env=work["env"], eval_freq=config["total_timesteps"], skip_initial_evaluation=True, **config
    )
    return algorithm.replace(eval_callback=lambda *_: ())


def main(work: dict[str, Any], layout: str) -> None:
    algorithm = algorithm_for(work)
    keys, latest = jax.random.split(jax.random.PRNGKey(1000), work["seeds"]), {}
    began = time.perf_counter()
    function, shares = laid_out(algorithm.train, keys, layout)
    compiled = function.lower(shares).compile()

    def train() -> float:
        began = time.perf_counter()
        latest["state"], _ = jax.block_until_ready(compiled(shares))
        return time.perf_counter() - began

    def score() -> dict[str, Any]:
        def one(state: Any) -> jax.Array:
            params, act = algorithm.env_params, algorithm.make_act(state)
            if (
                work["agent"] == "ppo"
            ):  # Its own evaluation samples; ours takes the likeliest action.

                def act(obs: jax.Array, _: jax.Array) -> jax.Array:
                    choice = algorithm.actor.apply(
                        state.actor_ts.params, obs[None], method="_action_dist"
                    )
                    return choice.mode()[0]

            return evaluate(act, keys[0], algorithm.env, params, 32, params.max_steps_in_episode)[
                1
            ].mean()

        state = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), jax.device_get(latest["state"]))
        return {
            "returns": jax.jit(jax.vmap(one))(state).tolist(),
            "steps": int(state.global_step[0]),
        }

    serve(time.perf_counter() - began, train, score)


if __name__ == "__main__":
    main(sized(sys.argv[1], jax.default_backend()), sys.argv[2])
