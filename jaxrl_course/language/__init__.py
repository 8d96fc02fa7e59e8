"""Language models as policies: GRPO with tools, DPO and supervised fine-tuning.

It needs the `language` extra.
"""

from jaxrl_course.language.chat import Chat
from jaxrl_course.language.dpo import DPO
from jaxrl_course.language.grpo import GRPO
from jaxrl_course.language.model import LanguageModel, Reply, load
from jaxrl_course.language.rows import read_rows
from jaxrl_course.language.sft import SFT

__all__ = ["DPO", "GRPO", "SFT", "Chat", "LanguageModel", "Reply", "load", "read_rows"]
