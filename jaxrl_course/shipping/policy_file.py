"""The policy file. docs/formats.md describes it."""

import json
import os
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_course.core.errors import InputError, one_line
from jaxrl_course.experiment.acting import inner_network
from jaxrl_course.networks.network import Neural
from jaxrl_course.networks.policy import Policy
from jaxrl_course.shipping import parts
from jaxrl_course.storage import files, npz

FORMAT_VERSION = 1
_VERSION, _DESCRIPTION = "format_version", "description"
_WHAT = "a policy of jaxrl-course"


def save(policy: Policy, path: str | os.PathLike[str]) -> None:
    path, arrays = Path(path).expanduser(), {}
    description = json.dumps(parts.take_apart(policy, "policy", arrays))
    if path.exists() and not _holds_a_policy(path):
        raise InputError(f"{path} exists and is not a policy file, so it is not replaced.")
    arrays |= {_VERSION: np.array(FORMAT_VERSION), _DESCRIPTION: np.array(description)}
    path.parent.mkdir(parents=True, exist_ok=True)
    files.replace_file(path, lambda file: npz.write(file, arrays))


def _holds_a_policy(path: Path) -> bool:
    try:
        return {_VERSION, _DESCRIPTION} <= npz.read(path, _WHAT).keys()
    except InputError:
        return False


def load(path: str | os.PathLike[str], network: Any) -> Policy:
    if Path(path).expanduser().is_dir():
        raise InputError(f"{path} is a folder. For a run folder, use rl.load(directory).policy().")
    arrays = npz.read(Path(path).expanduser(), _WHAT)
    if missing := [name for name in (_VERSION, _DESCRIPTION) if name not in arrays]:
        raise InputError(f"{path} is not {_WHAT}: it has no {missing[0]}.")
    if arrays[_VERSION].dtype.kind not in "iu" or arrays[_VERSION].ndim:
        raise InputError(f"{path} is not {_WHAT}: its {_VERSION} is not a whole number.")
    files.check_version(path, int(arrays[_VERSION]), FORMAT_VERSION)
    try:
        description = json.loads(str(arrays[_DESCRIPTION]))
        return _working(parts.put_together(description, arrays, network))
    except parts.NeedsNetwork as error:
        raise InputError(f"{path} {error}.") from None
    except Exception as error:  # Whatever a file's contents make Flax or JAX raise.
        fault = "is damaged" if network is None else "is damaged, or does not fit this network"
        raise InputError(f"{path} {fault}: {one_line(error)}") from error


def _working(policy: Policy) -> Policy:
    """`policy`, once its arrays are known to be just those that its network and spaces need."""
    network = inner_network(policy)
    if isinstance(network, Neural):
        needed = jax.eval_shape(network.init, jax.random.key(0))
        if jax.tree.map(jnp.shape, needed) != jax.tree.map(jnp.shape, network.params):
            raise ValueError("its parameters are not those of its network")
    obs, carry = policy.network.inputs.example(), policy.network.initial_carry(1)
    jax.eval_shape(policy._step, obs, carry, None)
    return policy
