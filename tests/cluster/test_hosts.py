"""Three hosts with an agent each, and one job across them. The config and the store are in S3."""

import signal
import textwrap
import uuid
from contextlib import closing

import pytest
import s3fs

from debug_agent.agent import open_store
from debug_agent.agent.store.files import Files
from debug_agent.agent.store.roster import is_alive, read_roster
from debug_agent.agent.store.schemas import SCHEMAS
from debug_agent.protos.runs import digest
from tests.agent.daemon.test_security import TOKEN, make_certificate
from tests.cluster.elastic import ElasticJob
from tests.cluster.network import BRIDGE_ADDRESS, Network, require_namespaces
from tests.cluster.seaweed import BUCKET, Gate, environment
from tests.harness import COMMAND, PATIENCE, wait_for


class Cluster:
    def __init__(self, network, seaweed, directory):
        self.network, self._seaweed, self._prefix = network, seaweed, uuid.uuid4().hex
        self.url = f"s3://{BUCKET}/{self._prefix}/runs"
        self.hosts = network.build(directory, 3)
        gate = network.enter_context(closing(Gate(seaweed.port, network.listen())))
        self._write("")
        for host in self.hosts:
            host.config, host.url = f"s3://{BUCKET}/{self._prefix}/probes.toml", self.url
            host.env |= environment(gate.port, BRIDGE_ADDRESS)
            host.start()
        self.job = ElasticJob(self.hosts)

    def edit(self, config, store=""):
        wanted = self._write(config, store)
        for host in self.hosts:
            self.job.wait(lambda host=host: host.status()["config_hash"] == wanted, "the edit")
        return wanted

    def ranks(self, host):
        """The processes of the job's present run, as the host's agent knows them."""
        return host.status(self.job.run)["ranks"]

    def heartbeat(self, host):
        """The status that the host's agent last wrote to the store."""
        return next(s for s in read_roster(Files(self.url)).values() if s.host == host.name)

    def values(self, sql, *parameters):
        rows = open_store(self.url).query(sql, parameters, run=self.job.run).to_pylist()
        return [tuple(row.values()) for row in rows]

    def wait_for_rows(self, count, sql, *parameters):
        def stored():
            for host in self.hosts:
                if not host.status()["store_error"]:
                    host.store()  # commits now
            return len(rows := self.values(sql, *parameters)) >= count and rows

        return self.job.wait(stored, sql)

    def wait_for_firings(self):
        for host in self.hosts:
            self.job.wait(lambda host=host: self.ranks(host)[0]["rules"][0]["fired"], "the rule")
        self.wait_for_rows(3, "SELECT DISTINCT host FROM events WHERE kind = 'rule'")

    def why(self, code):
        """As a user on the first host asks it."""
        return self.hosts[0].json("why", "--store", self.url, "--run", self.job.run, code=code)

    def _write(self, config, store=""):
        # The margin is for a machine on which all hosts share a core or two with other tests.
        text = f'{textwrap.dedent(config)}\n[cluster]\nmargin = "4s"\n[store]\n{store}\n'
        self._seaweed.put(f"{self._prefix}/probes.toml", text.encode())
        return digest(text)


@pytest.fixture(scope="module")
def cluster(request, tmp_path_factory):
    require_namespaces()
    seaweed = request.getfixturevalue("seaweed")
    with pytest.MonkeyPatch.context() as patch, Network() as network:
        for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN"):
            patch.delenv(name, raising=False)
        for name, value in environment(seaweed.port).items():
            patch.setenv(name, value)
        s3fs.S3FileSystem.clear_instance_cache()
        yield Cluster(network, seaweed, tmp_path_factory.mktemp("hosts"))


def pick(row, *keys):
    return tuple(row[key] for key in keys)


def test_an_edit_starts_at_one_step_on_every_host(cluster):
    cluster.edit("")
    cluster.job.begin()
    edit = cluster.edit('[probe.first]\nmatch = "0"')
    for host in cluster.hosts:
        cluster.job.wait(lambda host=host: cluster.ranks(host)[0]["plan"] == edit, "the switch")
    cluster.job.advance(1)
    cluster.job.pause()
    firsts = cluster.wait_for_rows(3, "SELECT host, min(step) FROM stats GROUP BY 1 ORDER BY 1")
    step = firsts[0][1]
    assert step >= 3
    assert firsts == [("host0", step), ("host1", step), ("host2", step)]
    for host in cluster.hosts:
        (rank,) = cluster.ranks(host)
        assert pick(rank, "plan", "plan_step", "missed_step") == (edit, step, None)


def test_why_finds_a_nan_that_began_on_another_host(cluster):
    cluster.edit('[rule.blowup]\nwhen = "nonfinite"\nthen = ["log", "dump"]\nlimit = 1')
    cluster.job.begin()
    cluster.job.order(host2="nan")
    cluster.wait_for_firings()
    rank, step = pick(cluster.job.state(cluster.hosts[2]), "rank", "acted_at")
    cluster.job.pause()
    found = pick(cluster.why(1)["fault"], "kind", "rank", "step", "site", "phase")
    assert found == ("nan", rank, step, "1", "forward")


def test_why_finds_the_rank_on_another_host_that_the_rest_wait_for(cluster):
    cluster.edit('[rule.hang]\nwhen = "stall"\nafter = "10s"')
    cluster.job.begin()
    cluster.job.order(host1="hang")
    cluster.wait_for_firings()
    rank, step = pick(cluster.job.state(cluster.hosts[1]), "rank", "acted_at")
    fault = cluster.why(1)["fault"]
    assert pick(fault, "kind", "rank", "step", "op") == ("stall", rank, step, "all_reduce")
    assert sorted([rank, *fault["waiting"]]) == [0, 1, 2]
    path, _, line = fault["user_source"].rpartition(":")
    assert (
        "# the hang" in (cluster.hosts[1].directory / path).read_text().split("\n")[int(line) - 1]
    )


REMOTE = """
    import os, signal
    from debug_agent import adapters
    adapters.attach(run="remote", required=True)
    adapters.note(answer=42)
    assert adapters.flush(120)
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_tls_with_a_token_works_between_hosts(cluster, tmp_path):
    server, trainer, user = cluster.hosts
    key, certificate = make_certificate(tmp_path / "tls")
    env = {"DEBUG_AGENT_ADDRESS": f"{server.ip}:7070", "DEBUG_AGENT_TOKEN": TOKEN}
    env |= {"DEBUG_AGENT_TLS_CA": certificate, "DEBUG_AGENT_TLS_NAME": "debug-agent"}
    keys = {"DEBUG_AGENT_TLS_KEY": key, "DEBUG_AGENT_TLS_CERT": certificate}
    (config := tmp_path / "probes.toml").write_text("[store]")
    with (log := tmp_path / "agent.log").open("w") as file:
        agent = server.spawn([COMMAND, "start", "-c", config], env | keys, stderr=file)
    wait_for(lambda: "listening at" in log.read_text() or agent.poll() is not None, "the agent")

    trainer.python(REMOTE, env=env, code=-signal.SIGKILL)
    store = open_store(str(tmp_path / "runs"))
    notes = store.query("SELECT host, number FROM notes").to_pylist()
    assert notes == [{"host": trainer.name, "number": 42}]
    wrong = env | {"DEBUG_AGENT_TOKEN": TOKEN[::-1]}
    assert "refused the token" in user.cli("stop", env=wrong, code=2).stderr
    # The agent cannot ask another host's kernel, so only the lost connection tells of the death.
    wait_for(lambda: len(store.query("FROM processes WHERE event = 'killed'")), "the death")
    user.cli("stop", env=env)
    assert agent.wait(PATIENCE) == 0


LAYERS = '[probe.layers]\nmatch = "{0,1,2}"\n'


def assert_stored_once_or_counted(cluster, attempts):
    """`attempts` has what the processes themselves said at their pauses. Returns who dropped."""
    for host in cluster.hosts:
        cluster.job.wait(lambda host=host: not host.status()["store_error"], "the spool to empty")
        host.store()
    sent = SCHEMAS.keys() - {"processes", "probes"}  # those two are the agent's own rows
    stored = " UNION ALL ".join(
        f"SELECT host, rank, attempt, '{table}' AS name, seq, 1 AS n FROM {table}"
        + " WHERE kind != 'dropped'" * (table == "events")
        for table in sent
    )
    lost = "SELECT host, rank, attempt, cause, NULL, count FROM events WHERE kind = 'dropped'"
    found = cluster.values(f"""
        SELECT host, rank, sum(n), sum(n) FILTER (name = 'stats'),
            count(seq) - count(DISTINCT (name, seq)) FILTER (seq IS NOT NULL) AS repeated
        FROM ({stored} UNION ALL {lost}) GROUP BY host, rank, attempt
    """)
    assert sorted(found) == sorted(
        (host, state["rank"], state["records"], 3 * state["steps"], 0)
        for states in attempts
        for host, state in states.items()
    )
    return {row[0] for row in cluster.values(lost)}


def test_a_host_that_is_cut_off_until_its_spool_is_full_counts_what_it_drops(cluster):
    job, host = cluster.job, cluster.hosts[2]
    cluster.edit(LAYERS + '[queue]\nrows = "128KiB"', store='spool_bytes = "32KiB"')
    job.begin()
    with cluster.network.cut(host):
        job.wait(lambda: "spool takes no more" in (host.status()["store_error"] or ""), "the spool")
        job.wait(lambda: cluster.ranks(host)[0]["dropped"], "the queue to overflow")
        job.advance(3)
    assert host.name in assert_stored_once_or_counted(cluster, [job.pause()])


def test_a_kill_and_elastic_restarts_behind_a_cut_lose_nothing_and_why_finds_the_kill(cluster):
    job, (_, host, heir) = cluster.job, cluster.hosts
    cluster.edit(LAYERS)
    job.begin()
    job.wait(lambda: job.run in str(cluster.heartbeat(host)), "a heartbeat that names the run")
    cluster.wait_for_rows(3, "SELECT DISTINCT host FROM notes")
    with cluster.network.cut(host):
        job.wait(lambda: host.status()["spooled_bytes"], "the spool")
        first = job.pause()
        victim = first[host.name]
        job.kill(host)
        job.order()
        job.advance(3)
        second = job.pause()

        # For now the store shows only the deaths that followed.
        cluster.wait_for_rows(1, "FROM processes WHERE event IN ('killed', 'crashed')")
        job.wait(lambda: not is_alive(cluster.heartbeat(host)), "the host to count as dead")
        verdict = cluster.why(1)
        assert not verdict["fault"]["sure"]
        assert any(host.name in doubt for doubt in verdict["fault"]["doubts"])
        assert any(host.name in notice["cause"] for notice in verdict["notices"])

        job.remove(host)
        job.order()
        job.advance(3)
        third = job.pause()
        assert third[heir.name]["rank"] == victim["rank"]
        heir.store()

    assert not assert_stored_once_or_counted(cluster, [first, second, third])
    job.wait(lambda: is_alive(cluster.heartbeat(host)), "the host to be back")
    verdict = cluster.why(1)
    found = pick(verdict["fault"], "kind", "signal", "rank", "attempt", "sure")
    assert found == ("killed", "SIGKILL", victim["rank"], 0, True)
    # The host's second process was stored last, but it is the heir's that still runs.
    assert verdict["latest_attempt"] == {"attempt": 2, "fault": None}
