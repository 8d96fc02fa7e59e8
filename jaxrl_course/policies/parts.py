"""A policy as JSON and named arrays, and back. Only the classes listed here are ever built."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from jaxrl_course.core.descriptions import describe_plainly, differences
from jaxrl_course.core.errors import InputError
from jaxrl_course.core.types import Arrays
from jaxrl_course.envs.joint_spaces import Dictionary, MultiDiscrete
from jaxrl_course.envs.spaces import Box, Discrete, Grid, WholeBox
from jaxrl_course.networks.action_values import ActionValues
from jaxrl_course.networks.dynamics import Dynamics
from jaxrl_course.networks.inputs import Inputs
from jaxrl_course.networks.modules import Model, Torso
from jaxrl_course.networks.network import Neural
from jaxrl_course.networks.planner import Planner
from jaxrl_course.networks.tables import Constant, Linear, Table, Tiles
from jaxrl_course.networks.user_modules import as_linen
from jaxrl_course.ops import distributions, exploration, joint_distributions
from jaxrl_course.ops.moments import Moments
from jaxrl_course.policies.base import BasePolicy

# Files hold these names, and the names of the classes' fields. A new field needs a default.
KINDS: dict[str, type] = {
    "policy": BasePolicy,
    "inputs": Inputs,
    "moments": Moments,
    "neural": Neural,
    "model": Model,
    "torso": Torso,
    "action values": ActionValues,
    "table": Table,
    "tiles": Tiles,
    "constant": Constant,
    "linear": Linear,
    "planner": Planner,
    "dynamics": Dynamics,
    "box": Box,
    "whole box": WholeBox,
    "grid": Grid,
    "discrete": Discrete,
    "multi-discrete": MultiDiscrete,
    "dictionary": Dictionary,
    "categorical": distributions.Categorical,
    "gaussian": distributions.Gaussian,
    "squashed gaussian": distributions.SquashedGaussian,
    "late squashed gaussian": distributions.LateSquashedGaussian,
    "multi-categorical": joint_distributions.MultiCategorical,
    "joint": joint_distributions.Joint,
    "epsilon-greedy": exploration.EpsilonGreedy,
    "epsilon-likeliest": exploration.EpsilonLikeliest,
    "noisy deterministic": exploration.NoisyDeterministic,
}
_NAMES = {cls: name for name, cls in KINDS.items()}
_OWN = "own network"


class NeedsNetwork(InputError):
    """The file is sound, but the user's module is missing or is another."""


def take_apart(value: Any, path: str, arrays: Arrays) -> Any:
    """`value` in JSON's types. Its arrays are put in `arrays`, under their paths."""

    def each(items: Mapping[Any, Any]) -> dict[str, Any]:
        return {name: take_apart(x, f"{path}.{name}", arrays) for name, x in items.items()}

    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        if value.dtype.kind not in "biuf":
            raise InputError(f"{path} holds {value.dtype}, which an .npz file cannot.")
        name = path if path not in arrays else f"{path}.{len(arrays)}"  # A key may hold a dot.
        arrays[name] = np.asarray(value)
        return {"array": name}
    if kind := "policy" if isinstance(value, BasePolicy) else _NAMES.get(type(value)):
        return {"kind": kind, "fields": each(_fields(value))}
    if isinstance(value, nn.Module):
        return {_OWN: describe_plainly(value, {})}
    if isinstance(value, Mapping) and all(isinstance(name, str) for name in value):
        return {"items": each(value)}
    if isinstance(value, tuple | list):
        return {
            "list" if isinstance(value, list) else "tuple": [*each(dict(enumerate(value))).values()]
        }
    raise InputError(
        f"This policy holds a {type(value).__name__}, which is code, and a policy file stores "
        "none. Keep its run folder."
    )


def _fields(value: Any) -> dict[str, Any]:
    if isinstance(value, Inputs):
        spaces = value.structure.unflatten(value.spaces)
        return {
            "spaces": spaces,
            "applied": sorted(value.applied),
            "ignored": sorted(value.ignored),
            "moves_channels": value.moves_channels,
            "flattens": value.flattens,
        }
    if isinstance(value, Grid):
        return {"rows": value.rows, "columns": value.columns}
    if isinstance(value, Box):
        return {"low": value.low, "high": value.high}
    if isinstance(value, Dictionary):
        return {"parts": dict(value)}
    if isinstance(value, Moments):
        return value._asdict()
    names = [x.name for x in dataclasses.fields(value) if x.name not in ("parent", "name")]
    return {name: getattr(value, name) for name in names}


def put_together(data: Any, arrays: Arrays, network: Any) -> Any:
    """The inverse of `take_apart`. `network` is the user's own module, if the policy had one."""

    def each(items: Mapping[str, Any]) -> dict[str, Any]:
        return {name: put_together(x, arrays, network) for name, x in items.items()}

    if not isinstance(data, dict):
        return data
    if "array" in data:
        return jax.device_put(arrays[data["array"]])
    if "items" in data:
        return each(data["items"])
    if "tuple" in data:
        return tuple(put_together(x, arrays, network) for x in data["tuple"])
    if "list" in data:
        return [put_together(x, arrays, network) for x in data["list"]]
    if _OWN in data:
        return _own_network(data[_OWN], network)
    cls, fields = KINDS[data["kind"]], each(data["fields"])
    if cls is Inputs:
        names = {name: frozenset(fields[name]) for name in ("applied", "ignored")}
        flags = {name: bool(fields.get(name)) for name in ("moves_channels", "flattens")}
        return dataclasses.replace(Inputs.of(fields["spaces"]), **names, **flags)
    return Dictionary(fields["parts"], "action_space") if cls is Dictionary else cls(**fields)


def _own_network(stored: dict[str, Any], network: Any) -> nn.Module:
    name = stored["user_class"]
    if network is None:
        raise NeedsNetwork(
            f"has your own network, {name}, and stores no code. Pass it in again, in Python: "
            "rl.Policy.load(path, network=...)"
        )
    module = as_linen(network)
    if changes := "; ".join(differences(stored, describe_plainly(module, {}), "network")):
        raise NeedsNetwork(f"has another network: {changes.replace('the folder', 'the file')}")
    return module
