"""H100s that are only described, and what a program compiled for them would launch."""

import collections
import math
import re
from pathlib import Path
from typing import Any

import jax
from jax.experimental import topologies

# These rename or order values, or end what their partner began.
FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}
FREE |= {"after-all", "add-dependency", "fusion-done", "async-done"}
_HEADER = re.compile(r"(?P<entry>ENTRY )?%(?P<name>\S+) \(.*\{$")
_OPERATION = re.compile(r" = (?:\(.*?\)|\S+) ([a-z][\w-]*)\(")
_TRIPS = re.compile(r'"known_trip_count":\{"n":"(\d+)"')


def cards(count: int) -> list[Any]:
    described = Path(__file__).with_name("h100.pbtxt").read_text()
    layout = f"1x1x{count}"
    return topologies.get_topology_desc(
        "h100", "cuda", target_config=described, topology=layout
    ).devices


def over_seeds(train: Any, keys: Any) -> Any:
    """`vmap(train)`, compiled for one card."""
    there = jax.sharding.SingleDeviceSharding(cards(1)[0])
    shape = jax.ShapeDtypeStruct(keys.shape, keys.dtype, sharding=there)
    return jax.jit(jax.vmap(train)).lower(shape).compile()


def count(text: str) -> collections.Counter[str]:
    """The `launches`, `branches` and `open_loops` of one call, from its compiled text.

    A loop counts as often as it goes round. An open one, whose length the compiler does not know,
    counts once. A branch counts its longer side.
    """
    lines: dict[str, list[str]] = collections.defaultdict(list)
    entry = name = ""
    for line in text.splitlines():
        if header := _HEADER.match(line):
            name = header["name"]
            entry = name if header["entry"] else entry
        else:
            lines[name].append(line)

    def inside(line: str, *roles: str) -> list[collections.Counter[str]]:
        lists = re.findall(rf"\b(?:{'|'.join(roles)})=(\{{.*?\}}|%[^\s,]+)", line)
        return [total(name) for found in lists for name in re.findall(r"%([^\s,}]+)", found)]

    def total(name: str) -> collections.Counter[str]:
        found: collections.Counter[str] = collections.Counter()
        for line in lines[name]:
            operation = match[1] if (match := _OPERATION.search(line)) else "constant"
            if operation == "while":
                trips = _TRIPS.search(line)
                for what, each in inside(line, "body")[0].items():
                    found[what] += each * int(trips[1] if trips else 1)
                found["open_loops"] += trips is None
            elif operation == "conditional":
                sides = inside(line, "branch_computations", "true_computation", "false_computation")
                found.update(max(sides, key=lambda side: side["launches"]), branches=1)
            elif operation == "call":
                found.update(inside(line, "to_apply")[0])
            elif operation not in FREE:
                found["launches"] += 1
        return found

    return total(entry)


def copies(compiled: Any, size: int) -> bool:
    """Whether it copies an array of `size` numbers: one launch, but it may cost more than all."""
    shapes = re.findall(r" = \w+\[([\d,]+)\]\S* copy\(", compiled.as_text())
    return any(math.prod(map(int, shape.split(","))) == size for shape in shapes)


def per_iteration(compiled: Any, iterations: int) -> dict[str, float]:
    found, use = count(compiled.as_text()), compiled.memory_analysis()
    held = use.argument_size_in_bytes + use.output_size_in_bytes - use.alias_size_in_bytes
    return {
        **{what: found[what] / iterations for what in ("launches", "open_loops", "branches")},
        "mib": (held + use.temp_size_in_bytes) / 2**20,
    }
