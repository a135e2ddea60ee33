import pytest

pytest.register_assert_rewrite("tests.adapters.stacks.job")

from tests.adapters.stacks.job import Job  # noqa: E402
from tests.harness import Agent  # noqa: E402


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    agents = []

    def start(program, *arguments, **options):
        agents.append(Agent(tmp_path_factory.mktemp("job")))
        return Job(agents[-1], program, *arguments, **options)

    yield start
    for agent in agents:
        agent.close()
