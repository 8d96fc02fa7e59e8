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


def demonstration(row, with_tool):
    """Every demonstration has the right answer, but only some get it from the tool."""
    call = {"name": "multiply", "arguments": {"a": row["a"], "b": row["b"]}}
    calling = [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": str(row["answer"])},
    ]
    answer = {"role": "assistant", "content": f"It is {row['answer']}."}
    return [{"role": "user", "content": row["prompt"]}, *calling * with_tool, answer]


def main(seeds=3):
    """Each seed's success on 128 unseen products, after the start and after GRPO."""
    model, rows = rl.language.load(MODEL), problems(1256)
    shown, unseen, practised = rows[:128], rows[128:256], rows[256:]
    limits = {"max_new_tokens": 48, "max_steps_in_episode": 2}
    task = rl.language.Chat(practised, "number", [multiply], eval_rows=unseen, **limits)
    demonstrations = [demonstration(row, i % 3 == 0) for i, row in enumerate(shown)]
    imitation = rl.language.SFT(model, demonstrations, learning_rate=1.5e-3)
    start = rl.run(imitation, task, steps=128, seeds=seeds)
    result = rl.run(
        rl.language.GRPO(model, learning_rate=5e-4), task, steps=256, seeds=seeds, start_from=start
    )
    sampled = result.curves.groupby("run")["episode_return"]
    found = {"after SFT": start.returns, "after GRPO": result.returns}
    found |= {
        "first samples": sampled.first().to_numpy(),
        "last samples": sampled.last().to_numpy(),
    }
    for label, successes in found.items():
        print(f"{label}: {', '.join(f'{x:.0%}' for x in successes)}")
    return found


if __name__ == "__main__":
    main()
