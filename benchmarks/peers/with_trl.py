"""GRPO steps in TRL, on the workload `SUMS`. The argument after its name is the precision."""

import sys
import tempfile
import time

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, TrainerCallback
from trl import GRPOConfig, GRPOTrainer
from workloads import SUMS, after_a_step, sum_reward, sum_rows

answers, sys.stdout = sys.stdout, sys.stderr  # The trainer prints its logs.
dtype = getattr(torch, sys.argv[2])


class Turns(TrainerCallback):
    """Holds the trainer between steps."""

    def on_step_begin(self, *_: object, **__: object) -> None:
        self.began = time.perf_counter()

    def on_step_end(self, *_: object, **__: object) -> None:
        after_a_step(time.perf_counter() - self.began, answers)


def reward(completions: list, answer: list, **_: object) -> list[float]:
    return [sum_reward(x, {"answer": y}) for x, y in zip(completions, answer, strict=True)]


rows = [x | {"prompt": [{"role": "user", "content": x["prompt"]}]} for x in sum_rows()[0]]
with tempfile.TemporaryDirectory() as folder:
    settings = GRPOConfig(
        folder,
        per_device_train_batch_size=SUMS["groups"] * SUMS["group_size"],
        num_generations=SUMS["group_size"],
        max_completion_length=SUMS["max_new_tokens"],
        learning_rate=SUMS["learning_rate"],
        gradient_checkpointing=False,
        bf16=False,
        use_cpu=not torch.cuda.is_available(),
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
    )
    GRPOTrainer(
        AutoModelForCausalLM.from_pretrained(SUMS["model"], dtype=dtype),
        reward,
        settings,
        Dataset.from_list(rows),
        callbacks=[Turns()],
        peft_config=LoraConfig(r=8, lora_alpha=16, target_modules=SUMS["lora_targets"]),
    ).train()
