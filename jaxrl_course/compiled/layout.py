"""How a batch of runs is laid out on the devices, and how one run's function is lifted over it."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, Sharding, SingleDeviceSharding

from jaxrl_course.agents.agent import Agent, State
from jaxrl_course.backends.hardware import Hardware
from jaxrl_course.backends.sharding import ENV_AXIS
from jaxrl_course.backends.strategy import fast_paths
from jaxrl_course.backends.training import kernel_in_use
from jaxrl_course.compiled import loop
from jaxrl_course.core.trees import nbytes, take
from jaxrl_course.core.types import Tree
from jaxrl_course.envs.task import Task, step_shapes
from jaxrl_course.envs.vec_env import vec_env
from jaxrl_course.networks.images import channels_lead, is_image
from jaxrl_course.networks.modules import Torso
from jaxrl_course.networks.native_modules import has_products

RUN_AXIS = "runs"
_LARGEST_CHEAP_STATE = 2**14  # bytes. A larger state's reset is not drawn ahead for every step.


class Arguments(NamedTuple):
    """What a program is called with: the seeds, and the leaves of (agent, task)."""

    seeds: Any
    scalars: list[Any]  # one value for each run; None where the leaf is a table
    tables: list[Any]  # shared by all runs; None where the leaf is a scalar


@dataclasses.dataclass(frozen=True)
class Layout:
    """Either `width` runs on each device, or one run with its environments over all of them."""

    mesh: Mesh
    width: int
    block: int  # how many of a device's runs it trains together, under `vmap`

    @staticmethod
    def of(agent: Agent, task: Task, count: int, devices: Any = None) -> "Layout":
        """The layout for batches of up to `count` runs, on `devices` or else on all."""
        devices = devices or jax.devices()
        if count == 1 and shards_envs(agent, task, len(devices)):
            return Layout(Mesh(np.array(devices), (ENV_AXIS,)), 1, 1)
        if vec_env(task).steps_runs_together:
            devices = devices[: 1 + _overlaps(agent, task)]
        width = math.ceil(count / len(devices))
        if jax.process_count() == 1:
            devices = devices[: math.ceil(count / width)]
        hardware, block = Hardware.current(), 1
        if hardware.vectorizes(gains_by_vmap(agent, task)):
            block = width
        elif is_native(agent, task):
            block = hardware.block(width, work_bytes(agent, task, 0))
        return Layout(Mesh(np.array(devices), (RUN_AXIS,)), width + -width % block, block)

    @property
    def slots(self) -> int:
        """How many runs a batch is padded to."""
        return self.width * self.mesh.shape.get(RUN_AXIS, 1)

    @property
    def per_run(self) -> Sharding:
        return self._sharding(jax.P(RUN_AXIS if RUN_AXIS in self.mesh.shape else None))

    @property
    def shared(self) -> Sharding:
        return self._sharding(jax.P())

    def _sharding(self, spec: jax.P) -> Sharding:
        if self.mesh.size == 1:  # A program with no mesh skips the partitioner, and starts sooner.
            return SingleDeviceSharding(self.mesh.devices.item())
        return NamedSharding(self.mesh, spec)

    def fill(self, tree: Tree) -> Tree:
        """Pad arrays over runs to every slot, by repeating the last run, and place them."""

        def padded(x: Any) -> Any:
            return x if len(x) == self.slots else x[np.minimum(np.arange(self.slots), len(x) - 1)]

        return jax.tree.map(lambda x: _place(padded(x), self.per_run), tree)

    def arguments(
        self, variants: Sequence[tuple[Agent, Task]], seeds: Sequence[int], which: Any
    ) -> Arguments:
        """For runs with these `seeds`, on the devices. `which` indexes `variants` for each."""
        columns = list(zip(*map(jax.tree.leaves, variants), strict=True))
        scalars = [None if np.ndim(x[0]) else _canonical(x).take(which) for x in columns]
        tables = [_canonical(x[0]) if np.ndim(x[0]) else None for x in columns]
        placed = self.fill(np.array(seeds, np.uint32))
        return Arguments(placed, self.fill(scalars), _place(tables, self.shared))

    def shapes(self, agent: Agent, task: Task) -> Arguments:
        """The shapes of `arguments`, with nothing put on a device."""

        def shape(x: np.ndarray) -> Any:
            sizes, sharding = (x.shape, self.shared) if x.ndim else ((self.slots,), self.per_run)
            return jax.ShapeDtypeStruct(sizes, x.dtype, sharding=sharding)

        leaves = [_canonical(x) for x in jax.tree.leaves((agent, task))]
        scalars = [None if x.ndim else shape(x) for x in leaves]
        tables = [shape(x) if x.ndim else None for x in leaves]
        return Arguments(shape(np.zeros((), np.uint32)), scalars, tables)

    def over_runs(self, function: Callable[..., Tree], structure: Any) -> Callable[..., Tree]:
        """Lift `function(agent, task, key, own, *common)` to `(Arguments, own, *common)`."""

        def on_device(runs: Tree, tables: list[Any], common: Tree) -> Tree:
            def one(run: Tree) -> Tree:
                seed, scalars, own = run
                leaves = [x if x is not None else y for x, y in zip(scalars, tables, strict=True)]
                key = loop.key_of_seed(seed)
                return function(*jax.tree.unflatten(structure, leaves), key, own, *common)

            if self.width == 1:
                return take(one(take(runs, 0)), None)
            if self.block > 1:
                # A user's callback, for one, may have no rule for `vmap`.
                with contextlib.suppress(NotImplementedError):
                    if self.block == self.width:
                        return jax.vmap(one)(runs)
                    return jax.lax.map(one, runs, batch_size=self.block)
            return jax.lax.map(one, runs)

        if self.mesh.shape.get(RUN_AXIS, 1) > 1:
            split, whole = jax.P(RUN_AXIS), jax.P()
            on_device = jax.shard_map(
                on_device,
                mesh=self.mesh,
                in_specs=(split, whole, whole),
                out_specs=split,
                check_vma=False,
            )

        def lifted(arguments: Arguments, own: Tree, *common: Any) -> Tree:
            return on_device((arguments.seeds, arguments.scalars, own), arguments.tables, common)

        return lifted


def _overlaps(agent: Agent, task: Task) -> bool:
    """Whether half of the runs learn while the other half's simulators step.

    That pays on a CPU, for an agent that learns after every step. Runs that collect whole rollouts
    would all be stepping at the same time, so they do better to share one call. It needs workers,
    since a call that hangs would block every device, and only a process can be killed.
    """
    learns_often = agent._update_schedule() is not None
    return learns_often and vec_env(task).has_workers and not Hardware.current().batches_runs


def gains_by_vmap(agent: Agent, task: Task) -> bool:
    """Whether runs are best trained together under `vmap`, even on a CPU."""
    return agent.vectorize_runs or vec_env(task).steps_runs_together


def shards_envs(agent: Agent, task: Task, devices: int) -> bool:
    """Whether one run is large enough to spread its environments over every device.

    Only fixed-length rollouts are spread. Whole episodes are dealt to environments as they come
    free, so each device would repeat all of the work.
    """
    sizes = devices, size_setting(agent, "num_envs", 1), agent.steps_per_iteration(task)
    large = Hardware.current().spreads(*sizes, threaded=is_native(agent, task) and task._cheap)
    streams = large and loop.state_shapes(agent, task).lanes is not None
    return streams and vec_env(task).can_be_sharded


def is_native(agent: Any, task: Task) -> bool:
    """Whether the native kernel does nearly all of the agent's learning."""
    if not (agent._steady and kernel_in_use()):
        return False
    if isinstance(agent._own_networks().get("network") or agent.torso(), Torso):
        return True
    return not has_products(_outputs.trace(agent, task, loop.state_shapes(agent, task)).jaxpr.jaxpr)


@jax.jit
def _outputs(agent: Agent, task: Task, state: State) -> Tree:
    with fast_paths():
        return agent.policy(task, state).outputs(state.lanes.obs, state.lanes.carry)


def size_setting(agent: Agent, name: str, otherwise: int) -> int:
    """A user's agent may lack a setting of this name, or mean something else by it."""
    value = getattr(agent, name, None)
    return value if type(value) is int and value > 0 else otherwise


def work_bytes(agent: Agent, task: Task, eval_episodes: int) -> int:
    """A rough guess at the bytes of the temporary arrays of an iteration."""
    state, step = step_shapes(task)
    images = any(is_image(x.shape) or channels_lead(x.shape) for x in jax.tree.leaves(step.obs))
    # A whole rollout goes forward, but only a minibatch goes back.
    per_unit = 4 + 12 // size_setting(agent, "minibatches", 1)
    units = sum(getattr(agent, "hidden", ())) * math.prod(task._agent_axis)
    activations = per_unit * units + 30 * nbytes(step.obs) * images
    drawn_ahead = min(nbytes(state), _LARGEST_CHEAP_STATE)
    per_step = 4 * nbytes(step.obs) + 2 * drawn_ahead + 128 + activations
    drawn = size_setting(agent, "batch_size", 0) * size_setting(agent, "n_steps", 1)
    training = max(agent.steps_per_iteration(task), drawn) * per_step
    return max(training, eval_episodes * (nbytes((state, step)) + 64))


def _canonical(values: Any) -> np.ndarray:
    array = np.asarray(values)
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)


def _place(tree: Tree, sharding: Sharding) -> Tree:
    return jax.tree.map(
        lambda x: jax.make_array_from_callback(x.shape, sharding, lambda index: x[index]), tree
    )
