"""Keeps secrets out of text that is logged, stored or shown."""

import os
import re
import shlex
from collections.abc import Sequence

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

# `api_key` and `hfToken` match; `tokenizer` and `max_tokens` do not.
_SECRET_WORD = r"(?i:token|keys?|secrets?|passw(?:or)?ds?|passphrase|credentials?)(?![a-z])"
_ASSIGNMENT = re.compile(
    rf"""({_SECRET_WORD}[\w.-]{{0,64}}(?:["']?\s?=|["']:)\s?"""
    rf"""|(?<!\S)--[\w.-]{{0,64}}?{_SECRET_WORD}[\w.-]{{0,64}}\s+)"""
    r"""("[^"]*"|'[^']*'|\S+)"""
)


def is_secret_name(name: str) -> bool:
    return re.search(_SECRET_WORD, name) is not None


def without_secrets(text: str) -> str:
    """Like `without_keys`, and also redacts what is assigned to a name such as `api_key`."""
    return _ASSIGNMENT.sub(rf"\1{HIDDEN}", without_keys(text))


def public_command(arguments: Sequence[str]) -> tuple[str, list[str]]:
    """A command line without credentials, and the values of its secret flags."""
    shown, secrets, is_value = [], [], False
    for argument in arguments:
        name, equals, value = argument.partition("=")
        is_secret = re.fullmatch(r"[\w.+-]+", name) is not None and is_secret_name(name)
        if is_value and not argument.startswith("--"):
            secrets.append(argument)
            shown.append(HIDDEN)
        elif is_secret and equals:
            secrets.append(value)
            shown.append(f"{name}={HIDDEN}")
        else:
            shown.append(without_secrets(argument))
        is_value = is_secret and not equals and name.startswith("-")
    return shlex.join(shown), secrets


def without_keys(text: str) -> str:
    """Redacts a library's error message: credentials from the environment, and those in URLs."""
    for variable in _VARIABLES:
        if len(value := os.environ.get(variable, "")) >= 8:
            text = text.replace(value, HIDDEN)
    text = re.sub(r"(?<=://)[^\s@\"']+@", f"{HIDDEN}@", text)
    return re.sub(r"(://[^\s?\"']+\?)[^\s\"']+", rf"\1{HIDDEN}", text)


def without_web_addresses(text: str) -> str:
    """Redacts whole http(s) URLs in config text, as any part of a webhook's URL may be secret."""
    return re.sub(r"(?i)\b(https?://)[^\s\"']+", rf"\1{HIDDEN}", text)
