import os
import signal
import socket
import stat
from pathlib import Path

from grpc_health.v1 import health_pb2, health_pb2_grpc

from debug_agent.protos.address import Address
from tests.harness import PATIENCE, free_port


def test_c14_a_second_start_is_refused_and_a_stale_socket_replaced(agent):
    agent.start()
    refused = agent.cli("start", "--config", agent.config, code=2)
    assert f"already listening at {agent.address}" in refused.stderr
    assert agent.status()["pid"] == agent.process.pid
    agent.stop(signal.SIGKILL)
    assert (path := Address.parse(agent.address).socket).is_socket()
    assert agent.start().status()["pid"] == agent.process.pid
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_c14_on_a_port(agent):
    agent.address = f"127.0.0.1:{free_port()}"
    agent.start()
    assert "already listening" in agent.cli("start", "--config", agent.config, code=2).stderr


def test_what_is_not_ours_at_the_address_is_left_alone(agent):
    path = Address.parse(agent.address).socket
    path.write_text("precious")
    assert "is not a socket" in agent.cli("start", "--config", agent.config, code=2).stderr
    assert path.read_text() == "precious"
    path.unlink()
    with socket.socket(socket.AF_UNIX) as other:
        other.bind(str(path))
        other.listen()
        assert "already listening" in agent.cli("start", "--config", agent.config, code=2).stderr
        assert path.is_socket()


def test_stop_frees_the_address_and_the_agent_exits_with_0(agent):
    first = agent.start().process
    assert str(first.pid) in agent.cli("stop").stdout
    assert list(Path(agent.env["TMPDIR"]).iterdir()) == []
    assert first.wait(PATIENCE) == 0
    assert "no agent is running" in agent.cli("stop", code=2).stderr


def test_a_default_directory_that_others_can_write_to_is_refused(agent):
    (directory := Path(agent.env["TMPDIR"], f"debug-agent-{os.getuid()}")).mkdir()
    directory.chmod(0o777)
    refused = agent.cli("start", "-c", agent.config, code=2, env={"DEBUG_AGENT_ADDRESS": None})
    assert "is not a directory private to you" in refused.stderr


def test_a_store_that_cannot_be_made_is_refused_at_the_start(agent):
    agent.write("[store]\nurl = 'probes.toml/runs'")
    assert "set [store] url" in agent.cli("start", "-c", agent.config, code=2).stderr


def test_standard_health_checks(shared_agent):
    with Address.parse(shared_agent.address).channel() as channel:
        for service in ("", "debug_agent.v1.Agent"):
            request = health_pb2.HealthCheckRequest(service=service)
            answer = health_pb2_grpc.HealthStub(channel).Check(request, timeout=PATIENCE)
            assert answer.status == health_pb2.HealthCheckResponse.SERVING
