"""The undocumented APIs of the training libraries that we use."""

from typing import Any


def default_callbacks() -> list[Any]:
    """The callback classes that every new Hugging Face Trainer instantiates."""
    from transformers.trainer import DEFAULT_CALLBACKS

    return DEFAULT_CALLBACKS
