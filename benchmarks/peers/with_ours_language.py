"""GRPO steps in jaxrl-course, on the workload `SUMS`. It answers as `with_trl.py` does."""

import sys
import time

import jaxrl_course as rl  # isort: skip

from workloads import SUMS, after_a_step, sum_reward, sum_rows

from jaxrl_course.experiment import trainer


def take_turns(progress: rl.Progress) -> None:
    global began
    after_a_step(time.perf_counter() - began, sys.stdout)
    began = time.perf_counter()


# Every step is reported, however short it is.
trainer.CHUNK_SECONDS = 0.0
settings = {name: SUMS[name] for name in ("groups", "group_size", "learning_rate", "lora_targets")}
model = rl.language.load(SUMS["model"])
agent = rl.language.GRPO(model, **settings)
task = rl.language.Chat(sum_rows()[0], sum_reward, max_new_tokens=SUMS["max_new_tokens"])
began = time.perf_counter()
rl.run(agent, task, 100 * agent.steps_per_iteration(task), callback=take_turns, progress=False)
