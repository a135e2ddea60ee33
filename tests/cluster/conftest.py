import uuid

import pytest
import s3fs

from tests.cluster.nodes import Nodes
from tests.cluster.seaweed import BUCKET, Gate, Seaweed, environment


@pytest.fixture(scope="package")
def seaweed():
    server = Seaweed()
    try:
        server.wait()
        yield server
    finally:
        server.close()


@pytest.fixture
def gate(seaweed):
    """The agents' way to the server. The test's own way is always open."""
    own = Gate(seaweed.port)
    yield own
    own.close()


@pytest.fixture
def on_s3(seaweed, gate, tmp_path, monkeypatch):
    """Two nodes, not started yet."""
    for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    for name, value in environment(seaweed.port).items():
        monkeypatch.setenv(name, value)
    s3fs.S3FileSystem.clear_instance_cache()
    nodes = Nodes(tmp_path, f"s3://{BUCKET}/{uuid.uuid4().hex}", environment(gate.port))
    yield nodes
    nodes.close()


@pytest.fixture
def nodes(tmp_path):
    """Two nodes on a shared directory, not started yet."""
    own = Nodes(tmp_path, str(tmp_path / "runs"))
    yield own
    own.close()
