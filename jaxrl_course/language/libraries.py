"""Hugging Face's libraries, which the `language` extra installs. They are slow to import."""

import logging
from typing import Any

from jaxrl_course.core.imports import import_extra


def library(name: str) -> Any:
    return import_extra(name, "language", "A language model")


def transformers() -> Any:
    """Only its tokenizers and configurations are used, so its plea for PyTorch is not shown."""
    logging.getLogger("transformers").addFilter(_is_not_about_pytorch)
    return library("transformers")


def _is_not_about_pytorch(record: logging.LogRecord) -> bool:
    return "PyTorch was not found" not in str(record.msg)
