"""What the archive of released files holds, and the script that made it.

`python tests/released.py ARCHIVE` was run once, on the code of the release. The archive is never
made again: every later version must read it as it is.
"""

import contextlib
import json
import shutil
import signal
import sys
import tarfile
import tempfile
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np

import jaxrl_course as rl

TINY = {
    "hidden": (3,),
    "num_envs": 2,
    "rollout_length": 4,
    "minibatches": 2,
    "epochs": 1,
    "batch_size": 4,
    "buffer_size": 16,
    "warmup_steps": 4,
    "target_period": 4,
    "atoms": 4,
    "episodes": 2,
    "groups": 2,
    "group_size": 2,
    "pairs": 8,
    "tiles": 2,
    "tilings": 2,
    "learning_rate": 0.05,
}


class HalfBounded(rl.Task):
    """One action has bounds and the other has none."""

    max_steps_in_episode = 3
    action_space = rl.Box([-2.0, -np.inf], [6.0, np.inf])

    def reset(self, key):
        place = jax.random.normal(key, (2,))
        return place, place

    def step(self, place, action, key):
        return place, rl.TimeStep(place, -((action - place) ** 2).sum())


class OwnTorso(nn.Module):
    @nn.compact
    def __call__(self, obs):
        return nn.tanh(nn.Dense(3)(obs))


def own_code(name):
    """What must be passed in again to open a folder."""
    if name == "gymnax-object":
        import gymnax
        from gymnax.wrappers.purerl import LogWrapper

        env, params = gymnax.make("CartPole-v1")
        return {"task": (LogWrapper(env), params.replace(max_steps_in_episode=6))}
    own = {"half-bounded": {"task": HalfBounded()}, "own-network": {"network": OwnTorso()}}
    return own.get(name, {})


def acts(policy, obs):
    """The actions for a batch of observations, and the outputs that they come from."""
    count = len(jax.tree.leaves(obs)[0])
    carry = jax.tree.map(lambda x: np.stack([x] * count), policy.initial_carry())
    return jax.jit(lambda p: (p.step(obs, carry)[0], p.outputs(obs, carry)[0]))(policy)


def _experiments(logs):
    from jaxrl_course.catalog import registry

    def short(id, **settings):
        return rl.make(id, **{"max_steps_in_episode": 6, **settings})

    grid, speed = short("GridWorld-v0", slip=0.3), short("SpeedLimit-v0")
    bandits = ("epsilon-greedy", "optimistic", "ucb", "gradient-bandit", "thompson")
    tasks = {
        **dict.fromkeys(("sac", "td3", "ddpg"), speed),
        **dict.fromkeys(bandits, rl.make("Bandit-v0", arms=3)),
        **dict.fromkeys(("round-robin", "shortest-queue"), short("Routing-v0")),
        "nearest-order": short("Warehouse-v0"),
        "linear-sarsa": short("MountainCar-v0"),
        "grpo": rl.make("ToolUse-v0", max_steps_in_episode=8),
        "dpo": rl.make("Tokens-v0"),
    }
    for name in registry.AGENTS:
        offline = name in ("bc", "cql", "iql")
        yield name, name, tasks.get(name, grid), {"dataset": logs} if offline else {}
    yield "ppo-recurrent", "ppo", short("TMaze-v0"), {"recurrent": True}
    yield "pqn-recurrent", "pqn", short("TMaze-v0"), {"recurrent": True}
    yield "ppo-constrained", "ppo", speed, {"cost_limit": 0.1}
    yield "ppo-reference", "ppo", rl.make("Tokens-v0"), {"kl_coef": 0.5}
    yield "ppo-image", "ppo", short("Breakout-MinAtar"), {"hidden": (1,)}
    yield "dqn-prioritized", "dqn", grid, {"prioritized": True}
    yield "dqn-quantile", "dqn", grid, {"distribution": "quantile"}
    yield "sac-discrete", "sac", grid, {}
    yield "wrapped", "a2c", rl.StackObservations(rl.Bonus(grid, 0.5, on=1), 2), {}
    yield "half-bounded", "impala", HalfBounded(), {}
    yield "own-network", "ppo", grid, own_code("own-network")
    yield "gymnax-object", "a2c", own_code("gymnax-object")["task"], {}
    yield "brackets[1]", "q-learning", grid, {}
    yield "unfinished-ppo", "ppo", grid, {}
    yield "unfinished-rainbow", "rainbow", grid, {}
    yield "unfinished-constrained", "ppo", speed, {"cost_limit": 0.1}


def _make(root):
    from jaxrl_course.bench.throughput import random_policy

    notes = {"folders": {}, "datasets": {}}
    for id, settings in (
        ("GridWorld-v0", {"slip": 0.3, "max_steps_in_episode": 6}),
        ("Bandit-v0", {"drift": 0.1}),
        ("ToolUse-v0", {}),
    ):
        task = rl.make(id, **settings)
        logs = rl.record(random_policy(task), task, 8)
        logs.save(root / f"{id}.npz")
        notes["datasets"][id] = logs.returns.tolist()

    for name, preset, task, settings in _experiments(rl.Dataset.load(root / "GridWorld-v0.npz")):
        agent = rl.preset(preset)
        tiny = {k: x for k, x in TINY.items() if k in agent.settings()}
        arguments = (agent.replace(**tiny | settings), task, 32, 2)
        options = {"eval_episodes": 4, "log_points": 4, "progress": False}
        if name.startswith("unfinished"):
            result = rl.run(*arguments, **options)  # What a resume must arrive at.
            stop = {"checkpoint_seconds": 0, "callback": _press_ctrl_c_half_way}
            with contextlib.suppress(KeyboardInterrupt):
                rl.run(*arguments, **options, **stop, directory=root / name)
            assert rl.load(root / name).steps == 16
        else:
            result = rl.run(*arguments, **options, directory=root / name)
        seen = rl.record(result.policy(1), result.task(1), 4).obs
        obs = jax.tree.map(lambda x: x[:4], seen)
        actions, outputs = acts(result.policy(1), obs)
        found = {"returns": result.returns, "obs": obs, "actions": actions, "outputs": outputs}
        notes["folders"][name] = jax.tree.map(lambda x: x.tolist(), found)
        (root / name / ".lock").unlink(missing_ok=True)
        jax.clear_caches()
    for file in root.rglob("commit_success.txt"):  # Orbax notes the path that it wrote to.
        file.write_text(file.read_text().replace(f"{root}/", ""))
    (root / "notes.json").write_text(json.dumps(notes))


def _press_ctrl_c_half_way(rows):
    if rows["step"].max() >= 16:
        signal.raise_signal(signal.SIGINT)


if __name__ == "__main__":
    folder = Path(tempfile.mkdtemp())
    _make(folder)
    with tarfile.open(sys.argv[1], "x:xz") as archive:
        for path in sorted(folder.iterdir()):
            archive.add(path, path.name)
    shutil.rmtree(folder)
