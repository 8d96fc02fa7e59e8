"""Whether an episode succeeded, for tasks that say so in their `info`.

`is_success` counts as it stands on the last step, as in Gymnasium-Robotics and Stable-Baselines3.
`success` counts if it is set on any step, as in Meta-World.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

SUCCESS_RATE = "success_rate"
AT_THE_END, EVER = "is_success", "success"
# A simulator on the host may say nothing until an episode ends, so it always passes on this entry:
# 1 or 0 for the episode so far, or -1 while its `info` has held neither name.
FROM_THE_HOST = "_succeeded"


def is_reported(info: Iterable[str]) -> bool:
    """False if the task has a `success_rate` of its own, which is then summed like any metric."""
    names = set(info)
    return SUCCESS_RATE not in names and not names.isdisjoint((AT_THE_END, EVER, FROM_THE_HOST))


def so_far(before: Float[Array, "B"], info: Mapping[str, Float[Array, "B"]]) -> Float[Array, "B"]:
    """Whether each episode would count as a success if it ended with this step."""
    if FROM_THE_HOST in info:
        return info[FROM_THE_HOST]
    if AT_THE_END in info:
        return (info[AT_THE_END] > 0).astype(before.dtype)
    return jnp.maximum(before, info[EVER] > 0)


def tidied(totals: Mapping[str, Any]) -> dict[str, Any]:
    """A host simulator's totals, for a user. If it never spoke of success, they do not either."""
    rest, rate = dict(totals), np.asarray(totals.get(SUCCESS_RATE, -1))
    rest.pop(SUCCESS_RATE, None)
    return rest | {SUCCESS_RATE: np.maximum(rate, 0)} if (rate >= 0).any() else rest
