"""Group relative policy optimisation (Shao et al., 2024) for a language model."""

import collections
from typing import ClassVar

import jax.numpy as jnp
import numpy as np

from jaxrl_course.core.settings import COUNT, NON_NEGATIVE, POSITIVE, Rule, one_of, setting
from jaxrl_course.core.types import Metrics
from jaxrl_course.envs.task import Task
from jaxrl_course.language.agent import Iteration, LanguageAgent, PerToken
from jaxrl_course.language.chat import UTILIZATION, Chat, Played
from jaxrl_course.language.conversation import Conversation
from jaxrl_course.language.generation import Sampling
from jaxrl_course.language.packing import Targets, Transcript
from jaxrl_course.ops import losses
from jaxrl_course.ops.returns import standardize


class GRPO(LanguageAgent):
    """GRPO: sample several conversations from each prompt, and favour the better ones.

    With A a reward's standing in its group, and r a token's probability over the one that it was
    sampled with, the loss is the mean over all sampled tokens of

        -min(r A, clip(r) A) + kl_coef * KL(policy || reference)

    The reference is the policy that the run began as. `steps` counts conversations.

    Example:
        result = rl.run(rl.language.GRPO(model), rl.language.Chat(rows, reward), steps=1_000)

    References:
        Shao et al. (2024), DeepSeekMath: Pushing the Limits of Mathematical Reasoning in Open
            Language Models.
        Zheng et al. (2025), Group Sequence Policy Optimization.
    """

    groups: int = setting(4, "Different prompts in one update.", COUNT)
    group_size: int = setting(8, "Conversations from each.", Rule(lambda n: n > 1, "at least 2"))
    num_envs: int | None = setting(
        None, "Conversations that generate at once; None suits the hardware.", COUNT
    )
    temperature: float = setting(1.0, "The logits are divided by this to sample.", POSITIVE)
    kl_coef: float = setting(0.0, "Penalty on KL to the reference.", NON_NEGATIVE)
    ratio: str = setting("token", "What one clipped ratio covers.", one_of("token", "sequence"))
    clip_range: float = setting(0.2, "How far the probability ratio may leave 1.", POSITIVE)
    epochs: int = setting(1, "Gradient steps on each batch of conversations.", COUNT)

    _usual_learning_rates: ClassVar[tuple[float, float]] = 3e-4, 3e-6

    def steps_per_iteration(self, task: Task) -> int:
        return self.groups * self.group_size

    def learn(self, task: Chat, now: Iteration) -> tuple[dict[str, float], list[Conversation]]:
        sampling = Sampling(now.key, self.temperature, self.num_envs, now.learner.memory)
        rows = now.rows(task.rows, self.groups)
        played = task._play(self.policy(task, now.learner.state), rows, sampling, self.group_size)
        advantages = self.advantages(played.rewards)
        examples = [
            [Transcript(x.tokens, x.sampled, {"log_prob": x.log_probs, "advantage": advantage})]
            for x, advantage in zip(played.conversations, advantages.ravel(), strict=True)
        ]
        tokens = sum(sum(x.sampled) for x in played.conversations)
        epochs = [self.descend(now, examples, tokens) for _ in range(self.epochs)]
        metrics = {name: sum(x[name] for x in epochs) / self.epochs for name in epochs[0]}
        metrics["groups_without_signal"] = (advantages == 0).all(-1).mean()
        return metrics | _metrics_of(played, tokens), played.conversations

    def advantages(self, rewards: np.ndarray) -> np.ndarray:
        """Each reward's standing in its group, as in TRL: (r - mean) / (sample std + 1e-4)."""
        groups = jnp.reshape(rewards, (-1, self.group_size))
        return np.asarray(standardize(groups, axis=-1, ddof=1, epsilon=1e-4))

    def loss(self, log_prob: PerToken, reference: PerToken | None, targets: Targets) -> Metrics:
        log_ratio = jnp.where(targets.valid, log_prob - targets.values["log_prob"], 0)
        ratio = jnp.exp(log_ratio)
        if self.ratio == "sequence":  # the geometric mean over a conversation's sampled tokens
            lengths = jnp.maximum(targets.sum_by_example(1.0), 1)
            ratio = jnp.exp(targets.sum_by_example(log_ratio) / lengths)[targets.example]
        terms = {
            "loss": -losses.clipped_objective(ratio, targets.values["advantage"], self.clip_range),
            "approx_kl": losses.approximate_kl(log_ratio),
            "clip_fraction": 1.0 * (abs(ratio - 1) > self.clip_range),
        }
        if reference is not None:
            # The ratio makes this estimate's gradient that of the KL itself.
            kl = jnp.exp(log_ratio) * losses.approximate_kl(reference - log_prob)
            terms |= {"loss": terms["loss"] + self.kl_coef * kl, "reference_kl": kl}
        return {name: targets.sum(x) for name, x in terms.items()}

    @property
    def _temperature(self) -> float:
        return self.temperature

    @property
    def _needs_reference(self) -> bool:
        return self.kl_coef > 0


def _metrics_of(played: Played, tokens: int) -> dict[str, float]:
    each = played.conversations
    metrics = {name: float(x.mean()) for name, x in played.totals().items()}
    metrics |= {"max_return": float(played.rewards.max()), UTILIZATION: played.utilization}
    metrics["entropy"] = sum(x.entropy for x in each) / tokens
    if len({x.prompt for x in each}) > 1:
        replies = collections.Counter(x.messages[-1]["content"] for x in each)
        metrics["same_reply"] = max(replies.values()) / len(each)
    return metrics
