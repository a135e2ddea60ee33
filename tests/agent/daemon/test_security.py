"""TCP, TLS and the token. Every connection here is to the test's own agent, on loopback."""

import datetime
import ipaddress
from pathlib import Path

import grpc
import numpy as np
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from grpc_health.v1 import health_pb2, health_pb2_grpc

from debug_agent.agent.config import loader
from debug_agent.agent.config.redaction import public_text
from debug_agent.agent.daemon.security import server_credentials
from debug_agent.agent.errors import ConfigError
from debug_agent.protos.address import Address, AddressError
from tests.agent.client import Client, stats_row
from tests.harness import PATIENCE, free_port

TOKEN = "a-token-for-tests-7f3a9c"
NOTING = """
    from debug_agent import adapters
    adapters.attach(run="sidecar")
    adapters.note(answer=42)
"""


def make_certificate(directory):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, directory.name)])
    names = [x509.DNSName("debug-agent"), x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]
    day = datetime.timedelta(1)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(x509.SubjectAlternativeName(names), critical=False)
        .sign(key, hashes.SHA256())
    )
    directory.mkdir()
    pem, form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    (directory / "key").write_bytes(key.private_bytes(pem, form, serialization.NoEncryption()))
    (directory / "cert").write_bytes(certificate.public_bytes(pem))
    return str(directory / "key"), str(directory / "cert")


@pytest.fixture
def guarded(agent, tmp_path, monkeypatch):
    key, certificate = make_certificate(tmp_path / "ours")
    (token := tmp_path / "token").write_text(TOKEN + "\n")
    monkeypatch.setenv("DEBUG_AGENT_TOKEN_FILE", str(token))
    monkeypatch.setenv("DEBUG_AGENT_TLS_CA", certificate)
    agent.address = f"127.0.0.1:{free_port()}"
    agent.env |= {"DEBUG_AGENT_TLS_KEY": key, "DEBUG_AGENT_TLS_CERT": certificate}
    return agent.start()


def test_a_process_attaches_over_tls_and_the_token_stays_secret(guarded):
    guarded.python(NOTING, env={"DEBUG_AGENT_TLS_NAME": "debug-agent"})
    assert guarded.values("SELECT number FROM notes") == [42]
    shown = guarded.cli("status", "--all", "--json").stdout + guarded.cli("stop").stdout
    kept = b"".join(path.read_bytes() for path in Path(guarded.url).rglob("*") if path.is_file())
    assert TOKEN not in shown + guarded.log() + kept.decode("latin-1")


def test_a_wrong_token_or_certificate_is_refused_with_a_reason(guarded, tmp_path):
    wrong = {"DEBUG_AGENT_TOKEN": TOKEN[::-1], "DEBUG_AGENT_STRICT": None}
    assert "refused the token" in guarded.python(NOTING, env=wrong).stderr
    for env, message in [
        ({"DEBUG_AGENT_TOKEN_FILE": None}, "refused the token"),
        ({"DEBUG_AGENT_TLS_CA": make_certificate(tmp_path / "other")[1]}, "TLS with the agent"),
        ({"DEBUG_AGENT_TLS_CA": None}, "no agent is running"),
    ]:
        assert message in guarded.cli("stop", code=2, env=env).stderr
    with Client(guarded) as client, pytest.raises(grpc.RpcError) as raised:  # it sends no token
        client.batch([stats_row(0, np.ones(1))])
        client.commit()
    assert raised.value.code() is grpc.StatusCode.UNAUTHENTICATED
    assert guarded.store().runs() == []
    with Address.parse(guarded.address).channel() as channel:
        answer = health_pb2_grpc.HealthStub(channel).Check(
            health_pb2.HealthCheckRequest(), PATIENCE
        )
    assert answer.status == health_pb2.HealthCheckResponse.SERVING


def test_beyond_loopback_both_tls_and_a_token_are_needed(monkeypatch, tmp_path):
    """These checks come before any socket is opened, and none is opened here."""
    address = Address.parse("0.0.0.0:7070")
    with pytest.raises(AddressError, match="needs TLS and a token; set DEBUG_AGENT_TOKEN"):
        address.check_private()
    monkeypatch.setenv("DEBUG_AGENT_TOKEN", "short")
    with pytest.raises(AddressError, match="the token must be 16 to"):
        address.metadata()
    monkeypatch.setenv("DEBUG_AGENT_TOKEN", TOKEN)
    with pytest.raises(AddressError, match="needs TLS and a token; set DEBUG_AGENT_TLS_KEY"):
        server_credentials(address)
    key, certificate = make_certificate(tmp_path / "ours")
    monkeypatch.setenv("DEBUG_AGENT_TLS_KEY", key)
    with pytest.raises(AddressError, match="TLS needs both"):
        server_credentials(address)
    monkeypatch.setenv("DEBUG_AGENT_TLS_CERT", certificate)
    assert server_credentials(address) is not None
    monkeypatch.setattr(grpc, "secure_channel", lambda *_: "encrypted")
    monkeypatch.setattr(grpc, "insecure_channel", lambda *_: "plain")
    assert address.channel() == "encrypted"  # even with no authority of our own


def test_no_name_from_a_client_becomes_a_path(agent):
    name = "../../outside/\0'*"
    with Client(agent.start(), name) as client:
        client.dump(0, np.ones(2), site=name, rule=name)
        client.commit()
    assert agent.values("SELECT run, site FROM dumps") == [(name, name)]
    assert {path.name for path in agent.directory.iterdir()} == {"agent.log", "probes.toml", "runs"}
    assert len(list(Path(agent.url, "runs").iterdir())) == 1


@pytest.mark.parametrize(
    "spelling",
    [
        'rule.r = {when = "stall", then = "webhook", webhook = "https://h.invalid/hunter2"}',
        "[rule.r]\nwhen = 'stall'\nthen = 'webhook'\nwebhook = 'http://me:hunter2@h.invalid'",
        '[rule.r]\nwhen = "stall"\nthen = "webhook"\nwebhook = """\\u0068ttp://h/\\\n  hunter2"""',
    ],
)
def test_the_config_is_kept_without_its_webhooks(spelling):
    kept = public_text(loader.parse(Path("probes.toml"), spelling))
    assert "hunter2" not in kept
    assert loader.parse(Path("probes.toml"), kept).config.rule["r"].then == ("webhook",)


@pytest.mark.parametrize(
    "config",
    [
        "[store]\nurl = 's3://me:hunter2@bucket/runs'",
        "[store]\nurl = 's3://bucket/runs?key=hunter2'",
        "[rule.r]\nwhen = 'stall'\nthen = 'webhook'\nwebhook = 'http://h:hunter2/'",
        "[rule.r]\nwhen = 'stall'\nthen = 'https://h.invalid/hunter2'",
    ],
)
def test_a_refusal_does_not_repeat_a_secret(config):
    with pytest.raises(ConfigError) as raised:
        loader.parse(Path("probes.toml"), config)
    assert "hunter2" not in str(raised.value)
