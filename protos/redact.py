"""Keeps secrets out of text that is logged, stored or shown."""

import os
import re

TOKEN_VARIABLE = "DEBUG_AGENT_TOKEN"
HIDDEN = "redacted"

_VARIABLES = (
    TOKEN_VARIABLE,
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "FSSPEC_S3_KEY",
    "FSSPEC_S3_SECRET",
)


def without_keys(text: str) -> str:
    """For a library's error message: hides our environment's keys, and those inside a URL."""
    for variable in _VARIABLES:
        if len(value := os.environ.get(variable, "")) >= 8:
            text = text.replace(value, HIDDEN)
    text = re.sub(r"(?<=://)[^\s@\"']+@", f"{HIDDEN}@", text)
    return re.sub(r"(://[^\s?\"']+\?)[^\s\"']+", rf"\1{HIDDEN}", text)


def without_web_addresses(text: str) -> str:
    """For what comes from a config: any part of a webhook's URL may be its password."""
    return re.sub(r"(?i)\b(https?://)[^\s\"']+", rf"\1{HIDDEN}", text)
