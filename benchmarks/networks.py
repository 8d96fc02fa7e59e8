"""Off the default path: users' modules, other activations, residual blocks and convolutions."""

import sys
from typing import Any

import jax
from arithmetic import flops_of_nature
from sides import SB3, Side, compared, flops_of, on_each_instruction_set, ours

LIKE_THE_DEFAULT = {
    "W1": ("own", "nnx", "swish", "elu", "gelu"),
    "PPO-wide": ("own", "swish", "elu", "gelu"),
    "W4-small": ("own", "swish"),
}


@on_each_instruction_set
def own_networks(instructions: str, **variables: str) -> dict[str, Any]:
    """Each variant of a workload, over the workload as it is."""
    found = {}
    for name, variants in LIKE_THE_DEFAULT.items():
        sides = {x: ours(name, x, **variables) for x in variants}
        sides["default"] = ours(name, **variables)
        found[name] = compared(sides, ["default"], instructions, flops_of(name))
    return found


@on_each_instruction_set
def simba(instructions: str, **variables: str) -> dict[str, Any]:
    return {
        name: compared({"ours": ours(name, **variables)}, [], instructions, flops_of(name))
        for name in ("simba", "simba-one", "simba-large")
    }


@on_each_instruction_set
def nature(instructions: str, **variables: str) -> dict[str, Any]:
    """A step here is one image of a batch's gradient."""
    sides = {x: Side(sys.executable, "nature.py", x, **variables) for x in ("ours", "xla")}
    for layout in ("contiguous_format", "channels_last") if jax.default_backend() == "cpu" else ():
        sides[f"torch, {layout}"] = Side(SB3, "nature.py", "torch", layout, **variables)
    return {"nature": compared(sides, ["xla"], instructions, flops_of_nature())}
