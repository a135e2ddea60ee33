"""The token and the certificates for TCP. They come from the environment, never from the config."""

import os
import re
from pathlib import Path

from debug_agent.protos.redact import TOKEN_VARIABLE

TOKEN_FILE_VARIABLE = "DEBUG_AGENT_TOKEN_FILE"
CERTIFICATE_VARIABLE = "DEBUG_AGENT_TLS_CERT"
KEY_VARIABLE = "DEBUG_AGENT_TLS_KEY"
AUTHORITY_VARIABLE = "DEBUG_AGENT_TLS_CA"
NAME_VARIABLE = "DEBUG_AGENT_TLS_NAME"

HEADER = "authorization"
MIN_TOKEN_CHARS = 16


class AddressError(ValueError):
    """An address that cannot be used; the message says what to do."""


def authorization() -> str | None:
    """The value of `HEADER`, if a token is set."""
    token = os.environ.get(TOKEN_VARIABLE) or None
    if token is None and (data := _read(TOKEN_FILE_VARIABLE)) is not None:
        token = data.decode(errors="replace")
    if token is None:
        return None
    if not re.fullmatch(f"[!-~]{{{MIN_TOKEN_CHARS},1024}}", token.strip()):
        raise AddressError(
            f"the token must be {MIN_TOKEN_CHARS} to 1024 ASCII characters without spaces; "
            "make one with `openssl rand -hex 32`"
        )
    return f"Bearer {token.strip()}"


def read_pem(variable: str) -> bytes | None:
    data = _read(variable)
    if data is not None and b"-----BEGIN " not in data:
        raise AddressError(f"the file that {variable} names is not in PEM format; convert it")
    return data


def _read(variable: str) -> bytes | None:
    if not (path := os.environ.get(variable)):
        return None
    try:
        return Path(path).read_bytes()
    except OSError as error:  # without the path, which may be the secret itself, set by mistake
        raise AddressError(
            f"cannot read the file that {variable} names: {error.strerror}; check the path"
        ) from None
