"""The counting and the limits of `make gpu-check`, and the sides of `make bench` on a GPU."""

import against_peers
import card
import jax
import pytest
from check import Case, faults

from jaxrl_course.backends.hardware import STRATEGY

PROGRAM = """
%fused (p: f32[]) -> f32[] {
  ROOT %n = f32[] negate(%p)
}
%short (p: f32[]) -> f32[] {
  ROOT %p = f32[] parameter(0)
}
%long (p: f32[]) -> f32[] {
  %a = f32[] fusion(%p), calls=%fused
  ROOT %b = f32[] copy(%a)
}
%step (p: (s32[], f32[])) -> (s32[], f32[]) {
  %x = f32[] get-tuple-element(%p), index=1
  %c = f32[] conditional(%i, %x, %x), branch_computations={%short, %long}
  %w = (s32[], f32[]) while(%p), condition=%short, body=%long
  ROOT %t = (s32[], /*index=1*/f32[]) tuple(%i, %c)
}
ENTRY %main (p: f32[]) -> f32[] {
  %g = (f32[4]{0}, s8[8]{0}) custom-call(%p), custom_call_target="gemm"
  ROOT %w.1 = (s32[], f32[]) while(%p), condition=%short, body=%step, backend_config={"known_trip_count":{"n":"10"}}
}
"""


def test_counts_worked_by_hand():
    assert card.count(PROGRAM) == {"launches": 1 + 10 * (2 + 2), "branches": 10, "open_loops": 10}


@pytest.mark.parametrize(
    ("name", "change", "fault"),
    [
        ("W3", {}, None),
        ("W3", {"launches": 75.1}, "launches"),
        ("dqn", {"open_loops": 1}, "open_loops"),
        ("reinforce", {"open_loops": 2}, None),
        ("reinforce", {"branches": 1}, "branches"),
        ("dqn", {"planned_over_xla": 0.9}, "memory"),
        ("dqn", {"planned_over_xla": 1.6}, "memory"),
        ("dqn", {"copies_replay": True}, "copies"),
        ("dqn", {"mib": 70_000}, "mib"),
        ("dqn", {"error": "no"}, "does not compile"),
    ],
)
def test_each_limit_fails_the_check(name, change, fault):
    usual = {"launches": 72, "open_loops": 0, "branches": 0, "mib": 700}
    found = faults(Case(name, "run"), usual | change)
    assert [fault in x for x in found] == ([True] if fault else [])


@pytest.mark.parametrize(("devices", "layout"), [(1, "vmap"), (4, "0")])
def test_rejax_batches_all_of_an_accelerators_seeds(devices, layout, monkeypatch):
    monkeypatch.setenv(STRATEGY, "accelerator")
    monkeypatch.setattr(jax, "device_count", lambda: devices)
    monkeypatch.setattr(against_peers, "Side", lambda *given, **_: given[-1])
    assert against_peers.jax_layouts("with_rejax.py", "W1") == [layout]
    assert against_peers.instruction_sets() == {"accelerator": {}}
