"""Teach a language model to multiply with a tool: a short supervised start, and then GRPO.

It needs the `language` extra, and downloads SmolLM2-135M-Instruct.
"""

import random

import jaxrl_course as rl

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["What is {} * {}?", "Multiply {} by {}.", "Find the product of {} and {}."]


def multiply(a: int, b: int):
    """Multiply two numbers."""
    return int(a) * int(b)


def problems(count):
    draw = random.Random(0)
    pairs = draw.sample([(a, b) for a in range(100, 1000) for b in range(a, 1000)], count)
    return [
        {"prompt": draw.choice(QUESTIONS).format(a, b), "a": a, "b": b, "answer": a * b}
        for a, b in (draw.sample(pair, 2) for pair in pairs)
    ]


def demonstration(row):
    call = {"name": "multiply", "arguments": {"a": row["a"], "b": row["b"]}}
    return [
        {"role": "user", "content": row["prompt"]},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": str(row["answer"])},
        {"role": "assistant", "content": f"It is {row['answer']}."},
    ]
