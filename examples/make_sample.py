"""Write the synthetic comparisons that the package ships.

Each answer has four scores, uniform from 1 to 5. The Bradley-Terry formula with WEIGHTS picks the
chosen one. No person or model judged any of them.
"""

import numpy as np
import pandas as pd
from scipy.special import expit

import jaxrl_course as rl

WEIGHTS = {"helpfulness": 0.9, "factuality": 1.2, "conciseness": 0.3, "safety": 0.7}


def sample(count=2000):
    random = np.random.default_rng(0)
    scores = random.uniform(1, 5, (2, count, len(WEIGHTS))).round(1)
    first_wins = random.random(count) < expit((scores[0] - scores[1]) @ list(WEIGHTS.values()))
    table = {"prompt_id": [f"synthetic-{row}" for row in range(count)]}
    for side, rows in zip(
        ("chosen", "rejected"), np.where(first_wins[:, None], scores, scores[::-1]), strict=True
    ):
        table |= {f"{side}_{name}": column for name, column in zip(WEIGHTS, rows.T, strict=True)}
    return pd.DataFrame(table)


if __name__ == "__main__":
    sample().to_csv(rl.preferences.sample_file(), index=False)
