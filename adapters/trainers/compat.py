"""What the libraries do not document."""

from typing import Any


def default_callbacks() -> list[Any]:
    """The classes that every new Hugging Face Trainer makes a callback of."""
    from transformers.trainer import DEFAULT_CALLBACKS

    return DEFAULT_CALLBACKS
