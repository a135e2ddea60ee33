"""Who may talk to the agent over TCP, and how."""

import hmac
from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from debug_agent.protos import credentials
from debug_agent.protos.address import Address, AddressError

_HEALTH = "/grpc.health.v1.Health/"


def server_credentials(address: Address) -> grpc.ServerCredentials | None:
    """None for a connection that is not encrypted."""
    if address.socket is not None:
        return None
    names = (credentials.KEY_VARIABLE, credentials.CERTIFICATE_VARIABLE)
    key, certificate = map(credentials.read_pem, names)
    if key and certificate:
        return grpc.ssl_server_credentials([(key, certificate)])
    if key or certificate:
        raise AddressError(f"TLS needs both {' and '.join(names)}; set the other one too")
    if address.leaves_the_machine:
        raise AddressError(
            f"{address.text} is not on this machine's loopback interface, so it needs TLS and a "
            f"token; set {' and '.join(names)}, or use unix:PATH or 127.0.0.1:PORT"
        )
    return None


class TokenCheck(grpc.aio.ServerInterceptor):
    """Refuses a call before any of its messages is read. Health checks need no token."""

    def __init__(self, expected: str) -> None:
        self._expected = expected.encode()

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        given = str(dict(handler_call_details.invocation_metadata).get(credentials.HEADER))
        known = hmac.compare_digest(given.encode(errors="replace"), self._expected)
        if known or handler_call_details.method.startswith(_HEALTH):
            return await continuation(handler_call_details)
        return grpc.stream_stream_rpc_method_handler(_refuse)


async def _refuse(_requests: object, context: Any) -> None:
    await context.abort(grpc.StatusCode.UNAUTHENTICATED, "the token is missing or wrong")
