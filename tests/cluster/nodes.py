"""Several agents on this machine, which share a config and a store as nodes would."""

import resource
import textwrap
from contextlib import contextmanager

from debug_agent.protos.runs import digest
from tests.harness import Agent, wait_for


class Nodes:
    def __init__(self, directory, url, env=None, count=2):
        self.url = url
        self.config = directory / "probes.toml"
        self.agents = [Agent(directory / f"node{number}") for number in range(count)]
        for number, agent in enumerate(self.agents):
            agent.config, agent.url = self.config, url
            agent.env |= {"DEBUG_AGENT_NODE": f"node{number}"} | (env or {})

    def __iter__(self):
        return iter(self.agents)

    def __getitem__(self, number):
        return self.agents[number]

    def text(self, config="", store=""):
        return f'{textwrap.dedent(config)}\n[store]\nurl = "{self.url}"\n{store}\n'

    def write(self, config="", store=""):
        self.agents[0].write(text := self.text(config, store))
        return digest(text)

    def start(self, config="", store=""):
        self.write(config, store)
        for agent in self.agents:
            agent.start()
        return self

    def store(self):
        """With all that every agent has received."""
        return [agent.store() for agent in self.agents][-1]

    def values(self, sql, *parameters, run=None):
        self.store()
        return self.agents[0].values(sql, *parameters, run=run)

    def close(self):
        for agent in self.agents:
            agent.close()


@contextmanager
def full_disk(agent):
    """The system refuses every byte that the agent writes to any file."""
    pid = agent.process.pid
    before = resource.prlimit(pid, resource.RLIMIT_FSIZE)
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (0, before[1]))
    try:
        yield
    finally:
        resource.prlimit(pid, resource.RLIMIT_FSIZE, before)


def store_error(agent, part=""):
    def said():
        error = agent.status()["store_error"] or ""
        return part in error and error

    return wait_for(said, f"status to say {part!r}")


def recovered(agent):
    wait_for(lambda: not agent.status()["store_error"], "writing to resume")
