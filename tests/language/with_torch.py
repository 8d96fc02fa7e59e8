"""What `transformers`, PEFT and TRL compute. It runs in .venv-trl, and writes an .npz file.

with_torch.py tiny OUT            the answers in tests/fixtures/language/answers.npz
with_torch.py model OUT MODEL     the logits and replies of a model, or of an adapter
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import tiny_models as tiny
import torch
from datasets import Dataset
from peft import AutoPeftModelForCausalLM, PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer

PLAINLY = {"bf16": False, "use_cpu": True, "report_to": "none", "gradient_checkpointing": False}


def of_model(source, every=1):
    """`every` thins out the positions and the vocabulary, to keep a stored answer small."""
    is_adapter = Path(source, "adapter_config.json").exists()
    auto = AutoPeftModelForCausalLM if is_adapter else AutoModelForCausalLM
    model = auto.from_pretrained(source, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(model.name_or_path)
    tokens, mask = map(torch.tensor, tiny.padded_batch())
    with torch.no_grad():
        found = {"logits": model(tokens, attention_mask=mask).logits[:, ::every, ::every].numpy()}
    for i, text in enumerate(tiny.PROMPTS):
        asked = [{"role": "user", "content": text}]
        prompt = tokenizer.apply_chat_template(
            asked, add_generation_prompt=True, return_tensors="pt"
        )
        whole = model.generate(**prompt, max_new_tokens=40, do_sample=False)[0]
        reply = whole[prompt["input_ids"].shape[1] :]
        found[f"tokens.{i}"] = whole.numpy()
        found[f"text.{i}"] = np.array(tokenizer.decode(reply, skip_special_tokens=True))
    return found


def adapted(base, adapter):
    model = AutoModelForCausalLM.from_pretrained(base)
    return PeftModel.from_pretrained(model, adapter, is_trainable=True)


def without_reference_adapter(trainer):
    """TRL copies an adapter that it is given, as the reference. Here that is the bare model."""
    if "ref" in trainer.model.peft_config:
        trainer.model.delete_adapter("ref")
    trainer.model.train()
    return trainer


def with_gradient(model, loss):
    loss.backward()
    found = {k: x.grad.numpy() for k, x in model.named_parameters() if x.grad is not None}
    names = {k: k.removeprefix("base_model.model.").replace(".default", "") for k in found}
    return {"loss": loss.detach().numpy()} | {names[k]: x for k, x in found.items()}


def padded(rows, side, dtype):
    rows = [torch.tensor(np.array(x), dtype=dtype) for x in rows]
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side)


def grpo(base, adapter, folder, ratio, kl_coef, temperature):
    """TRL turns the rewards into advantages for replies of its own, which are then replaced."""
    sizes = {"per_device_train_batch_size": 8, "num_generations": 4, "max_completion_length": 2}
    chosen = {"importance_sampling_level": ratio, "beta": kl_coef, "temperature": temperature}
    rows = [{"prompt": [{"role": "user", "content": x}]} for x in "aaaabbbb"]
    trainer = GRPOTrainer(
        adapted(base, adapter),
        lambda **_: tiny.REWARDS,
        GRPOConfig(folder, **sizes, **chosen, **PLAINLY),
        Dataset.from_list(rows),
        processing_class=AutoTokenizer.from_pretrained(base),
    )
    model, trainer.current_gradient_accumulation_steps = without_reference_adapter(trainer).model, 1
    inputs = {"advantages": trainer._generate_and_score_completions(rows)["advantages"]}
    prompts, replies, sampled, drift = tiny.grpo_batch()
    for name, tokens, side in (("prompt", prompts, "left"), ("completion", replies, "right")):
        inputs[f"{name}_ids"] = padded(tokens, side, torch.long)
        inputs[f"{name}_mask"] = padded([[1] * len(x) for x in tokens], side, torch.long)
    inputs["tool_mask"] = padded(sampled, "right", torch.long)
    inputs["num_items_in_batch"] = inputs["tool_mask"].sum()
    whole = [
        torch.cat([inputs[f"prompt_{x}"], inputs[f"completion_{x}"]], 1) for x in ("ids", "mask")
    ]

    def log_probs():
        with torch.no_grad():
            return trainer._get_per_token_logps_and_entropies(
                model, *whole, max(map(len, replies))
            )[0]

    inputs["old_per_token_logps"] = old = log_probs() + padded(drift, "right", torch.float32)
    with model.disable_adapter():
        inputs["ref_per_token_logps"] = log_probs()
    return with_gradient(model, trainer._compute_loss(model, inputs)) | {"old": old.numpy()}


def dpo(base, adapter, folder):
    """TRL also counts the newline after the stop token, which no model samples. It is left out."""
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    rows = [{k: [{"role": roles[k], "content": x}] for k, x in row.items()} for row in tiny.PAIRS]
    trainer = DPOTrainer(
        adapted(base, adapter),
        args=DPOConfig(folder, beta=0.1, **PLAINLY),
        train_dataset=Dataset.from_list(rows),
        processing_class=AutoTokenizer.from_pretrained(base),
    )
    model, rows = without_reference_adapter(trainer).model, list(trainer.train_dataset)
    for row in rows:
        for side in ("chosen_ids", "rejected_ids"):
            row[side] = row[side][: row[side].index(tiny.END) + 1]
    return with_gradient(model, trainer.compute_loss(model, trainer.data_collator(rows)))


def of_tiny_models(folder):
    bases = {name: tiny.write(folder / name, name) for name in tiny.CONFIGS}
    adapter = tiny.write_adapter(folder / "adapter", bases["smollm"])
    found = {name: of_model(path, 7) for name, path in (bases | {"adapter": adapter}).items()}
    given = bases["smollm"], adapter, folder / "out"
    found |= {name: grpo(*given, **settings) for name, settings in tiny.GRPO_CASES.items()}
    found["dpo"] = dpo(*given)
    return {f"{case}/{name}": x for case, arrays in found.items() for name, x in arrays.items()}


if __name__ == "__main__":
    what, out, *source = sys.argv[1:]
    with tempfile.TemporaryDirectory() as scratch:
        answers = of_tiny_models(Path(scratch)) if what == "tiny" else of_model(*source)
    np.savez_compressed(out, **answers)
