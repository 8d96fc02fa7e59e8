"""A workload in rejax, run as its README shows: jit(vmap(train)). It needs rejax's environment."""

import sys
import time
from typing import Any

import jax
import rejax
from rejax.evaluate import evaluate
from workloads import WORKLOADS, serve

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
    if work.get("shipped"):
        return SHIPPED
    config = {theirs: work[ours] for ours, theirs in THEIR_NAMES.items() if ours in work}
    network = {"activation": work["activation"]}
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
            "sac": {"agent_kwargs": network, "polyak": 0.96},
            "pqn": {"td_lambda": 0.8, "exploration_fraction": 0.3, "max_grad_norm": 10.0},
            "td3": {
                "actor_kwargs": network,
                "critic_kwargs": dict(network),
                "polyak": 0.92,
                "exploration_noise": 0.4,
            },
        }[work["agent"]]
    )


def main(work: dict[str, Any]) -> None:
    config = configure(work)
    algorithm = rejax.get_algo(work["agent"]).create(
        env=work["env"], eval_freq=config["total_timesteps"], skip_initial_evaluation=True, **config
    )
    algorithm = algorithm.replace(eval_callback=lambda *_: ())
    keys, latest = jax.random.split(jax.random.PRNGKey(1000), work["seeds"]), {}
    began = time.perf_counter()
    compiled = jax.jit(jax.vmap(algorithm.train)).lower(keys).compile()

    def train() -> float:
        began = time.perf_counter()
        latest["state"], _ = jax.block_until_ready(compiled(keys))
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

        state = latest["state"]
        return {
            "returns": jax.jit(jax.vmap(one))(state).tolist(),
            "steps": int(state.global_step[0]),
        }

    serve(time.perf_counter() - began, train, score)


if __name__ == "__main__":
    main(WORKLOADS[sys.argv[1]])
