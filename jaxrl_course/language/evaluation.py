"""Play a trained model on a `Chat`, to score it or to record its transcripts."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxrl_course.core.errors import InputError
from jaxrl_course.data.dataset import Dataset
from jaxrl_course.language.chat import Chat, Played
from jaxrl_course.language.generation import Sampling
from jaxrl_course.language.model import LanguageModel
from jaxrl_course.language.rows import Row


def chosen_rows(task: Any, seed: int) -> list[Row]:
    """The rows to evaluate on, in an order that the seed decides."""
    if not isinstance(task, Chat):
        name = getattr(task, "name", task)
        raise InputError(f"A language model is played on an rl.language.Chat, not on {name}.")
    rows = task._evaluated
    return [rows[i] for i in np.random.default_rng(seed).permutation(len(rows))]


def greedy(
    model: Any, task: Chat, rows: Sequence[Row], slots: int | None = None, memory: int | None = None
) -> Played:
    """One conversation for each row, since a second would be the same."""
    return task._play(model, rows, Sampling(jax.random.key(0), 0.0, slots, memory))


def transcripts(
    model: LanguageModel, task: Chat, episodes: int, seed: int, deterministic: bool
) -> tuple[Dataset, dict[str, Any]]:
    """A dataset with a step for each token, and what its source says of the decoding.

    The action is the token, and the observation the token before it, or -1.
    """
    rows = chosen_rows(task, seed)
    # Equal prompts lie together, so that each is computed once.
    rows = [rows[i] for i in np.sort(np.arange(episodes) % len(rows))]
    temperature = 0.0 if deterministic else model._temperature
    played, rewards, _ = task._play(
        model, rows, Sampling(jax.random.key(np.uint32(seed)), temperature)
    )
    length = np.array([len(x.tokens) for x in played], np.int32)
    tokens = np.concatenate([x.tokens for x in played]).astype(np.int32)
    reward = np.zeros(len(tokens), np.float32)
    reward[length.cumsum() - 1] = rewards
    dataset = Dataset(
        obs=np.concatenate([[-1, *x.tokens[:-1]] for x in played]).astype(np.int32),
        action=tokens,
        reward=reward,
        next_obs=tokens,
        log_prob=np.concatenate([x.log_probs for x in played]).astype(np.float32),
        from_policy=np.concatenate([x.sampled for x in played]),
        length=length,
        stop_reason=np.array([x.truncated for x in played], np.int32),
        seconds=np.full(len(played), np.nan, np.float32),
    )
    sampling = {"deterministic": deterministic, "temperature": temperature}
    sampling |= {"max_new_tokens": task.max_new_tokens, "dtype": model._transformer.dtype}
    return dataset, {
        "model": {"source": model._base.source, "sha256": model._base.sha256},
        "sampling": sampling | {"stop_ids": model._base.template.stop_ids},
        "transcripts": [
            {"messages": x.messages, "stop_reason": x.stop_reason, "reward": float(reward)}
            for x, reward in zip(played, rewards, strict=True)
        ],
    }


def version(model: LanguageModel) -> str:
    """A hash of the pretrained model and of all that was trained."""
    digest = hashlib.sha256(json.dumps([model._base.sha256, model._lora_alpha]).encode())
    for name in sorted(model._params):
        digest.update(np.asarray(model._params[name]).tobytes())
    return digest.hexdigest()[:12]
