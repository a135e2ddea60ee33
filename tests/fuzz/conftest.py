import os
import resource

import pytest

from tests.agent.cli.conftest import cli  # noqa: F401
from tests.fuzz.effort import cap_memory


@pytest.fixture(autouse=True)
def memory_cap():
    before = cap_memory(os.getpid())
    yield
    resource.setrlimit(resource.RLIMIT_DATA, before)
