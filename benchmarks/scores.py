"""Train presets on seeds that did not tune them, and write the table of docs/scores.md.

With arguments, it trains only the rows whose task or agent holds one. Each row has a run folder
under runs/scores, so a stopped script goes on where it was. Delete a folder to train it again.
"""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.stats

import jaxrl_course as rl

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs" / "scores.md"
HEADER = "| Task | Agent | Steps | Mean | 95% interval | Each seed | Published, or aim |"
CLEANRL = {"HalfCheetah": "1,443 ± 46", "Hopper": "2,383 ± 272", "Walker2d": "2,288 ± 572"}
SIMBA = {"CheetahRun": "SAC 178; SimBa 559", "WalkerWalk": "SAC 449; SimBa 951"}
GYMNAX_PPO = {"Asterix": 15, "Breakout": 28, "Freeway": 58, "SpaceInvaders": 131}


class Row(NamedTuple):
    task: str
    agent: str
    published: str
    seeds: int = 3
    settings: Mapping[str, Any] = {}  # of the task
    while_training: bool = False  # score the last tenth of training, and not an evaluation
    first_seed: int = 5000  # Move on from any seeds whose results led to a change of the preset.


ROWS = [
    *(
        Row(f"gymnasium/{name}-v4", "ppo", f"CleanRL's PPO {score}", 5, {}, True, 6000)
        for name, score in CLEANRL.items()
    ),
    *(Row(f"playground/{k}", "simba", x, 3, {"action_repeat": 2}) for k, x in SIMBA.items()),
    Row("playground/CartpoleBalance", "ppo", "aim 950", 8, first_seed=6000),
    Row("playground/CartpoleSwingup", "ppo", "aim 750", 8, first_seed=6000),
    Row("navix/Navix-DoorKey-5x5-v0", "ppo", "aim 0.9", 8),
    Row("brax/inverted_pendulum", "ppo", "aim 1,000"),
    Row("brax/hopper", "ppo", "aim 1,000"),
    Row("jumanji/Snake-v1", "ppo", "aim 10"),
    Row("craftax/Craftax-Classic-Symbolic-v1", "pqn", "aim 4"),
    Row("gymnasium/LunarLander-v3", "ppo", "aim 200"),
    *(
        Row(f"{game}-MinAtar", agent, f"gymnax's PPO {score}", seeds)
        for game, score in GYMNAX_PPO.items()
        for agent, seeds in {"ppo": 5 if game == "Breakout" else 3, "pqn": 3}.items()
    ),
]


def scores_of(row: Row) -> tuple[np.ndarray, int]:
    """Each seed's score, and the steps of the simulator that each took."""
    task = rl.make(row.task, **row.settings)
    result = rl.run(
        row.agent,
        task,
        seeds=range(row.first_seed, row.first_seed + row.seeds),
        eval_episodes=16 if row.while_training else 128,
        directory=ROOT / "runs" / "scores" / f"{row.agent}-{row.task.replace('/', '-')}",
    )
    for problem in result.diagnose().itertuples():
        print(f"{row.task}, runs {problem.runs}: {problem.problem}. {problem.evidence}")
    steps = rl.preset_steps(row.agent, task) * row.settings.get("action_repeat", 1)
    if not row.while_training:
        return result.returns, steps
    last = result.curves[result.curves["step"] > 0.9 * result.steps]
    return last.groupby("run")["episode_return"].mean().to_numpy(), steps


def number(x: float) -> str:
    return (f"{x:,.0f}" if abs(x) >= 100 else f"{x:.3g}").replace("-", "\N{MINUS SIGN}")


def line_of(row: Row, scores: np.ndarray, steps: int) -> str:
    """The interval is Student's, for the mean over seeds."""
    mean, reach = scores.mean(), scipy.stats.t.ppf(0.975, len(scores) - 1) * scipy.stats.sem(scores)
    cells = (
        *(f"`{row.task}`", f"`{row.agent}`", f"{steps / 1e6:g}M", f"**{number(mean)}**"),
        f"{number(mean - reach)} to {number(mean + reach)}",
        "; ".join(map(number, sorted(scores))),
        row.published,
    )
    return f"| {' | '.join(cells)} |"


def write(new: str) -> None:
    """Put a line in the page's table, in place of any for its task and agent."""
    before, _, rest = PAGE.read_text().partition(HEADER)
    table, _, after = rest.partition("\n\n")
    rule, *lines = table.strip().splitlines()
    found = {tuple(line.split("`")[1:4:2]): line for line in (*lines, new)}
    lines = [HEADER, rule, *(found[row[:2]] for row in ROWS if row[:2] in found)]
    PAGE.write_text(before + "\n".join(lines) + "\n\n" + after)


if __name__ == "__main__":
    for row in ROWS:
        if any(word in f"{row.agent} {row.task}" for word in sys.argv[1:] or [""]):
            print(line := line_of(row, *scores_of(row)), flush=True)
            write(line)
