"""Direct preference optimisation (Rafailov et al., 2023) for a language model."""

from typing import Any, ClassVar

import jax.numpy as jnp

from jaxrl_course.core.settings import COUNT, POSITIVE, setting
from jaxrl_course.core.types import Metrics
from jaxrl_course.envs.task import Task
from jaxrl_course.language.agent import Iteration, LanguageAgent, PerToken
from jaxrl_course.language.conversation import Conversation
from jaxrl_course.language.packing import Example, Targets, Transcript
from jaxrl_course.language.rows import Row, checked_rows, pair_row
from jaxrl_course.ops import losses


class DPO(LanguageAgent):
    """DPO: make each chosen reply likelier than the rejected one, with no reward model.

    With R = kl_coef * log(policy / reference) for a whole reply, the loss is the mean over pairs of

        -log sigmoid(R(chosen) - R(rejected))

    The reference is the policy that the run began as. `steps` counts pairs. A task is optional: it
    scores the policy, and its tools are described in the prompts.

    Example:
        pairs = [{"prompt": "What is 2 + 3?", "chosen": "5", "rejected": "6"}]
        result = rl.run(rl.language.DPO(model, pairs), steps=64)

    References:
        Rafailov et al. (2023), Direct Preference Optimization: Your Language Model is Secretly a
            Reward Model.
    """

    pairs: Any = setting(
        help='A list or a file of JSON lines. A row has "prompt", "chosen" and "rejected".',
        static=True,
        kw_only=False,
    )
    kl_coef: float = setting(0.1, "Penalty on KL to the reference: the paper's beta.", POSITIVE)
    batch_size: int = setting(8, "Pairs in one gradient step.", COUNT)

    _usual_learning_rates: ClassVar[tuple[float, float]] = 1e-4, 1e-6
    _data: ClassVar[str | None] = "pairs"

    def validate(self) -> None:
        super().validate()
        vars(self)["pairs"] = checked_rows("pairs", self.pairs, pair_row)

    def check(self, task: Task) -> None:
        super().check(task)
        self._check_data(task, self.pairs, "chosen", "rejected")

    def steps_per_iteration(self, task: Task) -> int:
        return self.batch_size

    def learn(self, task: Task, now: Iteration) -> tuple[dict[str, float], list[Conversation]]:
        examples = [self.example(row, task) for row in now.rows(self.pairs, self.batch_size)]
        return self.descend(now, examples, len(examples)), []

    def example(self, row: Row, task: Task) -> Example:
        """A pair's transcripts, with a sign of 1 for the chosen and -1 for the rejected."""
        template, tools = self.model._base.template, row["tools"] or self._schemas(task)
        return [
            Transcript.of_reply(*reply, sign=sign)
            for side, sign in (("chosen", 1), ("rejected", -1))
            for reply in template.replies(row[side], tools, row["first"])
        ]

    def loss(self, log_prob: PerToken, reference: Any, targets: Targets) -> Metrics:
        reward = self.kl_coef * (log_prob - reference)
        margin = targets.sum_by_example(targets.values["sign"] * reward)
        terms = {"loss": losses.preference_loss(margin), "accuracy": margin > 0, "margin": margin}
        is_pair = targets.sum_by_example(1.0) > 0
        return {name: jnp.where(is_pair, x, 0.0).sum() for name, x in terms.items()}

    @property
    def _needs_reference(self) -> bool:
        return True
