"""Supervised fine-tuning of a language model."""

from typing import Any, ClassVar

from jaxrl_course.core.settings import COUNT, setting
from jaxrl_course.core.types import Metrics
from jaxrl_course.envs.task import Task
from jaxrl_course.language.agent import Iteration, LanguageAgent, PerToken
from jaxrl_course.language.conversation import Conversation
from jaxrl_course.language.packing import Targets, Transcript
from jaxrl_course.language.rows import checked_rows, conversation_row


class SFT(LanguageAgent):
    """Supervised fine-tuning: learn to write the assistant's messages of given conversations.

    The loss is the mean of -log p over the assistant's tokens. `steps` counts conversations. A task
    is optional: it scores the policy, and its tools are described in the prompts.

    Example:
        conversations = [{"prompt": "What is 2 + 3?", "completion": "5"}]
        start = rl.run(rl.language.SFT(model, conversations), task, steps=64)
        result = rl.run(rl.language.GRPO(model), task, steps=1_000, start_from=start)

    References:
        Ouyang et al. (2022), Training Language Models to Follow Instructions with Human Feedback.
    """

    conversations: Any = setting(
        help='A list or a file of JSON lines. A row has "messages", or a "prompt" and a '
        '"completion".',
        static=True,
        kw_only=False,
    )
    batch_size: int = setting(8, "Conversations in one gradient step.", COUNT)

    _usual_learning_rates: ClassVar[tuple[float, float]] = 5e-4, 2e-5
    _data: ClassVar[str | None] = "conversations"

    def validate(self) -> None:
        super().validate()
        rows = checked_rows("conversations", self.conversations, conversation_row)
        vars(self)["conversations"] = rows

    def check(self, task: Task) -> None:
        super().check(task)
        self._check_data(task, self.conversations, "messages")

    def steps_per_iteration(self, task: Task) -> int:
        return self.batch_size

    def learn(self, task: Task, now: Iteration) -> tuple[dict[str, float], list[Conversation]]:
        template, tools = self.model._base.template, self._schemas(task)
        examples = [
            [Transcript.of_reply(*reply)]
            for row in now.rows(self.conversations, self.batch_size)
            for reply in template.replies(row["messages"], row["tools"] or tools, row["first"])
        ]
        return self.descend(now, examples, sum(sum(x.trained) for (x,) in examples)), []

    def loss(self, log_prob: PerToken, reference: PerToken | None, targets: Targets) -> Metrics:
        return {"loss": -targets.sum(log_prob)}
