"""Train presets on three new seeds, and write the table of docs/scores.md.

With arguments, it trains only the tasks whose ids hold one of them. Each row has a run folder under
runs/scores, so a stopped script goes on where it was. Delete a folder to train it again.
"""

import statistics
import sys
from pathlib import Path

import jaxrl_course as rl

ROOT = Path(__file__).parent.parent
PAGE, HEADER = ROOT / "docs" / "scores.md", "| Task | Agent | Steps | Median | Seeds | To compare |"
SEEDS = [1000, 1001, 1002]
PLAYGROUND_SEEDS = [2000, 2001, 2002]  # The others had a part in choosing these presets.
GYMNAX_PPO = {"Asterix": 15, "Breakout": 28, "Freeway": 58, "SpaceInvaders": 131}
# (task, agent) -> what to compare it with
ROWS = {
    ("playground/CartpoleBalance", "ppo"): "aim 950",
    ("playground/CartpoleSwingup", "ppo"): "aim 750",
    ("brax/inverted_pendulum", "ppo"): "aim 1,000",
    ("brax/hopper", "ppo"): "aim 1,000",
    ("jumanji/Snake-v1", "ppo"): "aim 10",
    ("craftax/Craftax-Classic-Symbolic-v1", "pqn"): "aim 4",
    ("navix/Navix-DoorKey-5x5-v0", "ppo"): "aim 0.9",
    ("gymnasium/LunarLander-v3", "ppo"): "aim 200",
    **{
        (f"{game}-MinAtar", agent): f"gymnax's PPO {score}"
        for game, score in GYMNAX_PPO.items()
        for agent in ("ppo", "pqn")
    },
}


def number(x: float) -> str:
    return f"{x:,.0f}" if abs(x) >= 100 else f"{x:.3g}"


def row(task: str, agent: str) -> str:
    folder = ROOT / "runs" / "scores" / f"{agent}-{task.replace('/', '-')}"
    seeds = PLAYGROUND_SEEDS if task.startswith("playground/") else SEEDS
    returns = sorted(rl.run(agent, task, seeds=seeds, directory=folder).returns)
    steps = f"{rl.preset_steps(agent, task) / 1e6:g}M"
    scores = f"**{number(statistics.median(returns))}** | {'; '.join(map(number, returns))}"
    return f"| `{task}` | `{agent}` | {steps} | {scores} | {ROWS[task, agent]} |"


def write(new: str) -> None:
    """Put a row in the page's table, in place of any for its task and agent."""
    before, _, rest = PAGE.read_text().partition(HEADER)
    table, _, after = rest.partition("\n\n")
    rule, *lines = table.strip().splitlines()
    rows = {tuple(line.split("`")[1:4:2]): line for line in (*lines, new)}
    lines = [HEADER, rule, *(rows[key] for key in ROWS if key in rows)]
    PAGE.write_text(before + "\n".join(lines) + "\n\n" + after)


if __name__ == "__main__":
    for task, agent in ROWS:
        if any(word in task for word in sys.argv[1:] or [""]):
            print(line := row(task, agent), flush=True)
            write(line)
