"""What the archive of release 50957f8 holds, and the script that made it.

`python tests/released_format_2.py ARCHIVE` was run once, on the code of that release and with the
`jumanji` and `tune` extras. The archive is never made again: every later version must read it.
"""

import contextlib
import itertools
import json
import shutil
import signal
import sys
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

import flax.linen as nn
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from released import TINY, acts

import jaxrl_course as rl

OPTIONS = {"eval_episodes": 4, "log_points": 4, "progress": False}


class Halved(rl.PPO):
    def loss(self, outputs, batch):
        total, metrics = super().loss(outputs, batch)
        return total / 2, metrics


class InNnx(nnx.Module):
    def __init__(self, rngs):
        self.layer = nnx.Linear(2, 3, rngs=rngs)

    def __call__(self, obs):
        return nnx.tanh(self.layer(obs))


class WithDropout(nn.Module):
    @nn.compact
    def __call__(self, obs, train=False):
        return nn.Dropout(0.5)(nn.Dense(3)(obs), deterministic=not train)


def momentum(learning_rate):
    return optax.sgd(learning_rate, momentum=0.5)


class Camera(rl.Task):
    """Its images are bytes, and it declares no bounds for them."""

    shape: tuple[int, ...] = (4, 4, 1)
    max_steps_in_episode = 3
    action_space = rl.Discrete(2)

    def reset(self, key):
        return (), jax.random.randint(key, self.shape, 0, 256).astype(jnp.uint8)

    def step(self, state, action, key):
        return (), rl.TimeStep(self.reset(key)[1], 1.0 * action, info={"episode_length": 2.0})


class Drift(rl.Task):
    """Its place becomes a float on the second step."""

    max_steps_in_episode = 4
    action_space = rl.Discrete(2)

    def reset(self, key):
        return (0, 0), jnp.ones(1)

    def step(self, state, action, key):
        return (state[0] + state[1], 1.0), rl.TimeStep(jnp.ones(1), state[0] * action)


class Lever(gymnasium.Env):
    """It has whole actions, and no time limit."""

    observation_space = gymnasium.spaces.Box(90, 110, (1,))
    action_space = gymnasium.spaces.Box(-3, 3, (1,), np.int32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.np_random.uniform(90, 110, 1).astype("f4"), {}

    def step(self, action):
        self.time += 1
        return np.float32([100 + self.time]), 1.0, self.time == 5, False, {}


class Gate(Lever):
    action_space = gymnasium.spaces.Discrete(2)

    def action_masks(self):
        return np.array([True, False])


def own_code(name):
    """What must be passed in again to open a folder."""
    own = {
        "own-loss": lambda: {"agent": tiny(Halved())},
        "own-optimizer": lambda: {"optimizer": momentum},
        "nnx-class": lambda: {"network": InNnx},
        "nnx-object": lambda: {"network": InNnx(nnx.Rngs(0))},
        "dropout": lambda: {"network": WithDropout()},
        "bytes": lambda: {"task": Camera()},
        "frames": lambda: {"task": Camera(shape=(3, 5, 5))},
        "drift": lambda: {"task": Drift()},
        "gymnasium-function": lambda: {"task": Lever},
        "gymnasium-wrapped": lambda: {
            "task": lambda: gymnasium.wrappers.NormalizeObservation(Gate())
        },
    }
    return own.get(name.removeprefix("unfinished-"), dict)()


def tiny(agent, **settings):
    agent = rl.preset(agent) if isinstance(agent, str) else agent
    return agent.replace(**{k: x for k, x in TINY.items() if k in agent.settings()} | settings)


def short(id, **settings):
    return rl.make(id, **{"max_steps_in_episode": 6, **settings})


def search(directory):
    space = {"learning_rate": (0.01, 1.0, "log"), "gamma": [0.5, 0.9]}
    sizes = {"trials": 8, "seeds": 2, "batch": 4, "confirm": 2, "eval_episodes": 2}
    task = short("GridWorld-v0", layout="S.G")
    return rl.tune(rl.QLearning(), task, space, 30, directory=directory, progress=False, **sizes)


REFERENCES = {"dry": (-1, 10), "icy": (-2, 10)}


def suite(directory):
    tasks = {"dry": short("GridWorld-v0", layout="S.G")}
    tasks["icy"] = tasks["dry"].replace(slip=0.5)
    options = {"references": REFERENCES, "evaluations": 2, "eval_episodes": 4, "progress": False}
    return rl.suite(["sarsa", "q-learning"], tasks, 32, 2, directory=directory, **options)


def _experiments(root):
    """Each folder's name, agent and task, and its other arguments to `rl.run`."""
    grid, speed = short("GridWorld-v0", slip=0.3), short("SpeedLimit-v0")
    yield "ippo", tiny("ippo"), "MatrixGame-v0", {}
    yield "mappo", tiny("mappo"), "MatrixGame-v0", {}
    yield "mpc", tiny("mpc", members=2, horizon=2, action_hold=1), speed, {}
    yield "options", tiny("options"), short("FourRooms-v0"), {}
    yield "linucb", tiny("linucb"), "Recommend-v0", {}
    yield "retrace", tiny("dqn", n_steps=2, retrace_lambda=0.9), grid, {}
    yield "squashed", tiny("ppo", squash_actions=True, shared_torso=True), speed, {}
    yield "evaluations", tiny("ppo", optimizer="adamw"), grid, {"evaluations": 2}
    yield "warm-start", tiny("a2c"), grid, {"start_from": root / "evaluations"}
    yield "sweep", tiny("sarsa"), grid, {"sweep": [{"gamma": 0.5}, {"slip": 0.1}]}
    yield "heavy-cart", tiny("a2c"), short("CartPole-v1", masscart=10.0), {}
    yield "jumanji", tiny("ppo"), short("jumanji/Snake-v1", num_rows=3, num_cols=3), {}
    yield "gymnasium-id", tiny("ppo"), short("gymnasium/CartPole-v1"), {}
    taxi = next(name for name in gymnasium.registry if name.startswith("Taxi-"))
    yield "unfinished-gymnasium-mask", tiny("dqn", hidden=(1,)), short(f"gymnasium/{taxi}"), {}
    yield "unfinished-ppo", tiny("ppo", stagger_episodes=True), grid, {"evaluations": 4}
    yield "unfinished-sac", tiny("sac"), speed, {}
    own = ("own-loss", "own-optimizer", "nnx-class", "nnx-object", "dropout", "bytes", "frames")
    for name in (*own, "drift", "gymnasium-function", "gymnasium-wrapped"):
        given = own_code(name)
        task, agent = given.pop("task", grid), given.pop("agent", None)
        yield f"unfinished-{name}", agent or tiny("ppo", **given), task, {}


def _noted(result):
    options = {"num_envs": 4, "rollout_length": 3, "record": True}
    seen = rl.collect(result.task(1), result.policy(1), jax.random.key(0), "stream", **options)
    obs = jax.tree.map(
        lambda x: x[-1, :, 0] if result.task()._agent_axis else x[-1], seen.steps.obs
    )
    found = {"returns": result.returns, "obs": obs, "acts": acts(result.policy(1), obs)}
    if len(result.evaluations):
        found["best_acts"] = acts(result.policy(1, best=True), obs)
    return jax.tree.map(lambda x: x.tolist(), found)


def _press_ctrl_c_half_way(rows):
    if len(rows) and rows["step"].max() >= 16:
        signal.raise_signal(signal.SIGINT)


def _make(root):
    notes = {"folders": {}}
    for name, agent, task, options in _experiments(root):
        arguments, options = (agent, task, 32, 2), OPTIONS | options
        stop = {"checkpoint_seconds": 0, "callback": _press_ctrl_c_half_way}
        with contextlib.suppress(KeyboardInterrupt):
            more = stop if name.startswith("unfinished") else {}
            rl.run(*arguments, **options, **more, directory=root / name)
        # What a resume must arrive at.
        with tempfile.TemporaryDirectory() as other:
            copy = shutil.copytree(root / name, Path(other, "copy"))
            resumed = rl.resume(copy, progress=False, **own_code(name))
        notes["folders"][name] = _noted(resumed)
        if name in ("unfinished-bytes", "unfinished-frames", "unfinished-nnx-class"):
            resumed.policy(1).save(root / f"{name}.npz")
        jax.clear_caches()

    rl.run(tiny("q-learning"), short("GridWorld-v0"), 16, **OPTIONS, directory=root / "extended")
    grown = rl.resume(root / "extended", steps=32, seeds=2, progress=False)
    notes["folders"]["extended"] = _noted(grown)
    logs = "episode,step,obs,next_obs,action,reward,terminated,truncated\n0,0,0,1,0,1,0,0\n0,1,1,2,1,1,1,0"
    (root / "logs.csv").write_text(logs)
    dataset = rl.read_logs(root / "logs.csv")
    dataset.save(root / "logs.npz")
    options = OPTIONS | {"eval_episodes": 0, "directory": root / "stand-in"}
    clone = rl.run(tiny("bc", dataset=dataset), dataset.stand_in(), 32, 2, **options)
    notes["stand-in"] = clone.policy(1).outputs(dataset.obs)[0].tolist()

    study = search(root / "search")
    notes["search"] = {"best": study.best, "confirmed": study.confirmed.returns.tolist()}
    from jaxrl_course.study import tuning

    calls, race = itertools.count(), tuning.race

    def race_once(*args, **options):
        if next(calls):
            raise KeyboardInterrupt
        return race(*args, **options)

    with mock.patch.object(tuning, "race", race_once), contextlib.suppress(KeyboardInterrupt):
        search(root / "unfinished-search")
    suite(root / "suite")

    for pattern in (".lock", "*.pdf", "*.png"):  # A suite draws its figures again on every call.
        for file in root.rglob(pattern):
            file.unlink()
    for pattern in ("commit_success.txt", "manifest.json"):  # These note the path of the folder.
        for file in root.rglob(pattern):
            file.write_text(file.read_text().replace(f"{root}/", ""))
    (root / "notes.json").write_text(json.dumps(notes))


if __name__ == "__main__":
    folder = Path(tempfile.mkdtemp())
    _make(folder)
    with tarfile.open(sys.argv[1], "x:xz") as archive:
        for path in sorted(folder.iterdir()):
            archive.add(path, path.name)
    shutil.rmtree(folder)
