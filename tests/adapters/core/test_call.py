"""Our gRPC client, against grpcio's server."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import grpc
import pytest

from debug_agent.adapters.core.transport.call import INVALID_ARGUMENT, Call
from debug_agent.protos.address import MESSAGE_OPTIONS, Address
from tests.agent.daemon.test_security import make_certificate
from tests.harness import PATIENCE, free_port

TOKEN = "t" * 1000
REASON = "naïve, 100% " * 40


def echo(requests, _context):
    yield from requests


def refuse(_requests, context):
    yield dict(context.invocation_metadata()).get("authorization", "").encode()
    context.abort(grpc.StatusCode.INVALID_ARGUMENT, REASON)


@pytest.fixture(params=["unix", "tcp", "tls"])
def address(request, agent, tmp_path, monkeypatch):
    methods = {f.__name__: grpc.stream_stream_rpc_method_handler(f) for f in (echo, refuse)}
    handlers = [grpc.method_handlers_generic_handler("test", methods)]
    server = grpc.server(ThreadPoolExecutor(1), handlers, options=MESSAGE_OPTIONS)
    text = agent.address if request.param == "unix" else f"127.0.0.1:{free_port()}"
    monkeypatch.setenv("DEBUG_AGENT_TOKEN", TOKEN)
    if request.param == "tls":
        monkeypatch.setenv("DEBUG_AGENT_TLS_CA", make_certificate(tmp_path / "ours")[1])
        pair = [(tmp_path / "ours" / name).read_bytes() for name in ("key", "cert")]
        server.add_secure_port(text, grpc.ssl_server_credentials([pair]))
    else:
        server.add_insecure_port(text)
    server.start()
    yield Address.parse(text)
    server.stop(None).wait(PATIENCE)


def test_messages_of_any_size_pass_both_ways_beyond_every_window(address):
    messages = [os.urandom(size) for size in (0, 1, 16_379, 16_380, 65_536, *[3 << 20] * 8)]

    def send():
        for message in messages:
            call.send(message)
        call.finish_sending()

    with closing(Call(address, "/test/echo")) as call:
        call.start()
        threading.Thread(target=send, daemon=True).start()
        assert list(call.receive()) == messages
    assert call.status == "0"


def test_the_token_goes_up_and_a_refusal_comes_down(address):
    with closing(Call(address, "/test/refuse")) as call:
        call.start()
        assert list(call.receive()) == [b"" if address.socket else f"Bearer {TOKEN}".encode()]
    assert (call.status, call.details) == (INVALID_ARGUMENT, REASON)


def test_cancelling_ends_a_call_that_waits(address):
    with closing(Call(address, "/test/echo")) as call:
        call.start()
        call.send(b"first")
        answers = call.receive()
        assert next(answers) == b"first"
        call.cancel()
        with pytest.raises(ConnectionError):
            next(answers)


@pytest.mark.parametrize("address", ["tls"], indirect=True)
@pytest.mark.parametrize("wrong", ["DEBUG_AGENT_TLS_NAME", "DEBUG_AGENT_TLS_CA"])
def test_a_certificate_of_another_name_or_authority_is_refused(
    address, wrong, tmp_path, monkeypatch
):
    is_name = wrong.endswith("NAME")
    monkeypatch.setenv(wrong, "other" if is_name else make_certificate(tmp_path / "other")[1])
    with closing(Call(address, "/test/echo")) as call, pytest.raises(OSError, match="CERTIFICATE"):
        call.start()
