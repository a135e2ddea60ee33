import http.client
import socket
from contextlib import closing

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.agent.client import Rank, stats_row
from tests.harness import free_port, wait_for

ODD = 'block."\\\n'


def config(port, more=""):
    return f"""
        [probe.blocks]
        match = "block.*"
        exclude = "block.skipped"
        [metrics]
        listen = "127.0.0.1:{port}"
        probes = "blocks"
        {more}
    """


def scrape(port, name, label=None):
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/metrics")
        families = text_string_to_metric_families(connection.getresponse().read().decode())
    samples = [sample for family in families for sample in family.samples]
    return {s.labels.get(label): s.value for s in samples if s.name == f"debug_agent_{name}"}


def test_the_agent_its_ranks_and_the_chosen_probes(agent):
    agent.start(config(port := free_port(), "max_series = 2"))
    with Rank(agent, 3, 1, step=8) as rank:
        sites = ["block.0", "head", "block.skipped", ODD, "block.too_many"]
        values = np.array([1, 2, np.nan])
        rank.batch([stats_row(step, values * step, site) for step in (6, 7) for site in sites])
        rank.commit()
        assert scrape(port, "tensor_max", "site") == {"block.0": 14, ODD: 14}
        assert scrape(port, "tensor_nan", "rank") == {"3": 1}
        assert scrape(port, "step", "run") == {"run": 8}
        assert scrape(port, "received_rows_total", "table") == {"stats": 10}
        assert scrape(port, "series_left_out_total") == {None: 1}
    wait_for(lambda: scrape(port, "ranks") == {None: 0}, "the rank to leave")
    assert scrape(port, "tensor_max") == {}
    agent.write("[unknown]")
    wait_for(lambda: scrape(port, "config_error") == {None: 1}, "the bad edit")


def test_a_port_that_is_taken_shows_in_status_and_an_edit_moves_it(agent):
    with socket.create_server(("127.0.0.1", 0)) as other:
        agent.start(config(other.getsockname()[1]))
        assert "cannot serve metrics" in agent.status()["problems"][0]
    agent.edit(config(port := free_port()))
    assert (scrape(port, "store_error"), agent.status()["problems"]) == ({None: 0}, [])
    assert agent.stop() == 0
    with pytest.raises(ConnectionRefusedError):
        scrape(port, "ranks")


def test_an_edit_respells_the_host_and_keeps_the_port(agent):
    agent.start(config(port := free_port()))
    agent.edit(config(port).replace("127.0.0.1", "127.1"))
    assert (scrape(port, "store_error"), agent.status()["problems"]) == ({None: 0}, [])
