"""What a policy accepts as an observation."""

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Counter, quiet, random_policy

import jaxrl_course as rl

THREE = (rl.Discrete(5), rl.Discrete(3), rl.Discrete(2))
NAMED = {"a": rl.Box(0, 1, (1,)), "b": rl.Box(0, 1, (1,)), "action_mask": rl.Box(0, 1, (2,))}


def observing(space, **changes):
    return type("Observed", (Counter,), {"observation_space": space, **changes})()


def test_a_tuple_of_numbers_is_an_observation_of_several_indices():
    kernel = np.zeros((10, 2))
    kernel[[4, 6, 8], 1] = 1  # Action 1 wins only if all three one-hot inputs are set.
    params = {"torso": {}, "Dense_0": {"kernel": kernel, "bias": np.array([2.5, 0])}}
    policy = rl.PQN(hidden=()).policy(observing(THREE), rl.State(params))
    assert [policy.act(x) for x in ((4, 1, 0), [4, 1, 0], (4, 0, 1))] == [1, 1, 0]
    assert policy.act(([4, 4], [1, 2], [0, 0])).tolist() == [1, 0]


@pytest.mark.parametrize(
    ("space", "obs", "message"),
    [
        (NAMED, {"x": [0], "y": [1], "action_mask": [1, 1]}, r"keys \['a', 'b'\], got \['x', 'y'"),
        (NAMED, {"a": [0], "b": [1]}, "has no action_mask"),
        (NAMED, (np.zeros(1), np.ones(1)), "is a tuple"),
        (THREE, {"a": 4, "b": 1, "c": 0}, "is a dict"),
        (THREE, (4, 1), "must have 3 parts"),
        (THREE, (4, 3, 0), r"3 is outside its space, Discrete\(n=3\)"),
        (THREE[0], [0, -1], "-1 is outside"),
    ],
)
def test_an_observation_of_another_form_is_refused(space, obs, message):
    policy = random_policy(observing(space))
    for call in (policy.act, policy.probabilities):
        with pytest.raises(ValueError, match=message):
            call(obs)


def test_an_index_outside_its_space_is_refused_everywhere():
    def step(self, index, action, key):
        return index + 1, rl.TimeStep(index + 1, 1.0, index + 1 >= self.ends_at)

    task = observing(rl.Discrete(4), reset=lambda self, key: (jnp.array(2),) * 2, step=step)
    with pytest.raises(ValueError, match="outside its Discrete space by step 2"):
        quiet(rl.QLearning(), task.replace(ends_at=5), 10)
    rl.check_task(task.replace(ends_at=4))  # Nothing reads the observation after an end.

    larger = rl.make("RandomWalk-v0", states=9, max_steps_in_episode=4)
    smaller = larger.replace(states=3)
    with pytest.raises(ValueError, match=r"policy observes Discrete\(n=5\)"):
        rl.evaluate(random_policy(smaller), larger)
    with pytest.raises(ValueError, match="outside its space"):
        quiet(rl.BC(rl.record(random_policy(larger), larger, 1)), smaller, 1)
