"""Edits and firings reach all ranks with one step. The ranks here are played by hand."""

import json
import signal
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.agent.client import Rank, event_row
from tests.harness import wait_for

PROBE = '[probe.p]\nmatch = "**"\nenabled = false\n'
PASSWORD = "hook-password-51c7"


@pytest.fixture
def rank():
    with ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(Rank(*arguments, **options))


@pytest.fixture
def hook():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            server.posts.append(json.loads(body) | {"path": self.path})
            server.may_answer.wait()
            self.send_response(server.code)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.posts, server.code, server.may_answer = [], 200, threading.Event()
        server.may_answer.set()
        server.rule = f"""
            [rule.r]
            when = "nonfinite"
            then = ["log", "webhook", "enable", "stop"]
            enable = "p"
            webhook = "http://127.0.0.1:{server.server_port}/{PASSWORD}"
            {PROBE}
        """
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.may_answer.set()
        server.shutdown()


def test_a_first_plan_and_a_run_of_one_rank_get_no_step(shared_agent, rank):
    shared_agent.edit("")
    alone = rank(shared_agent, 0, 1, "alone", step=7, pace=100)
    pair = [rank(shared_agent, number, 2, "pair", step=7 + number) for number in (0, 1)]
    edit = shared_agent.edit(PROBE)
    assert not alone.plan(edit).HasField("from_step")
    assert not any(member.plans[0].HasField("from_step") for member in pair)
    assert [member.plan(edit).from_step for member in pair] == [9, 9]


def test_the_step_is_ahead_of_a_fast_run_and_comes_back_if_it_pauses(agent, rank):
    agent.start()
    pair = [rank(agent, number, 2) for number in (0, 1)]
    edit, step = agent.write(PROBE), 0
    while not any(plan.hash == edit for plan in pair[0].plans):
        step += 1
        for member in pair:
            member.reach(step, pace=1000)
        agent.status()
    assert step < pair[0].plan(edit).from_step == pair[1].plan(edit).from_step <= step + 401
    wait_for(lambda: all(m.plans[-1].from_step == step + 1 for m in pair), "a nearer step")


def test_nodes_agree_on_each_edit_whichever_is_ahead(nodes, rank):
    nodes.start()
    ranks = [rank(nodes[number // 2], number, 4, step=10 * number) for number in range(4)]
    for every in (1, 2, 1):
        known = len(ranks[0].plans)
        edit = nodes.write(f"{PROBE}every = {every}")
        wait_for(lambda: all(len(r.plans) > known for r in ranks), "the edit")  # noqa: B023
        assert {(r.plans[-1].hash, r.plans[-1].from_step) for r in ranks} == {(edit, 31)}


def test_a_dead_node_is_marked_and_not_waited_for_and_then_learns_the_step(nodes, rank):
    quick = '[cluster]\ndead_after = "2s"\n'
    nodes.start(quick)
    first, second = (rank(nodes[number], number, 2, step=5) for number in (0, 1))

    def states():
        return [node["alive"] for node in nodes[1].json("status", "--all")["nodes"]]

    wait_for(lambda: states() == [True, True], "both nodes")
    nodes[0].stop(signal.SIGKILL)  # the leader
    edit = nodes.write(quick + PROBE)
    assert second.plan(edit).from_step == 6
    wait_for(lambda: states() == [False, True], "the node to be dead")
    assert "DEAD" in nodes[0].cli("status", "--store", nodes.url).stdout
    before = {"stream": first.stream, "started": first.started, "plan": first.plans[0].hash}
    assert rank(nodes[0].start(), 0, 2, step=50, **before).plan(edit).from_step == 6
    nodes[0].stop()
    assert len(states()) == 1


def test_a_node_that_never_sees_the_edit_is_waited_for_only_so_long(nodes, rank, tmp_path):
    config = '[cluster]\nwait = "1s"\n'
    (own := tmp_path / "own.toml").write_text(nodes.text(config))
    nodes[1].config = own
    nodes.start(config)
    first, second = (rank(nodes[number], number, 2) for number in (0, 1))
    wait_for(lambda: len(list(tmp_path.glob("runs/runs/*/board/*"))) == 2, "both notes")
    assert first.plan(nodes.write(config + PROBE)).from_step == 1
    assert "goes ahead without node1" in nodes[0].log()
    assert len(second.plans) == 1


def test_a_firing_on_one_node_reaches_all_and_is_posted_once(nodes, rank, hook):
    nodes.start(hook.rule)
    ranks = [rank(nodes[number // 2], number, 4, step=20) for number in range(4)]
    ranks[3].batch([event_row(19, "r", site="mlp", message="NaN in mlp")])
    firings = [member.firings() for member in ranks]
    assert all(own == firings[0] for own in firings)
    assert [(f.rule, f.step, f.from_step, f.site) for f in firings[0]] == [("r", 19, 21, "mlp")]
    (post,) = wait_for(lambda: hook.posts)
    expected = {"run": "run", "rule": "r", "rank": 3, "step": 19, "path": f"/{PASSWORD}"}
    assert {key: post[key] for key in expected} == expected
    assert post["details"]["kind"] == "nan"
    assert "rule 'r' fired in run 'run' rank 3 step 19: NaN in mlp" in nodes[1].log()

    for member in ranks[:3]:  # as after an all-reduce
        member.batch([event_row(19, "r")])
    ranks[2].batch([event_row(20, "r")])
    assert [[f.step for f in member.firings(2)] for member in ranks] == [[19, 20]] * 4
    for agent in nodes:
        assert agent.stop() == 0
    assert [post["step"] for post in hook.posts] == [19, 20]


def test_a_firing_that_is_sent_again_after_a_crash_is_not_posted_again(agent, rank, hook):
    first = rank(agent.start(hook.rule), 0, 1)
    first.batch([event_row(3, "r")])
    wait_for(lambda: hook.posts)
    agent.stop(signal.SIGKILL)
    before = {"stream": first.stream, "started": first.started, "plan": first.plans[0].hash}
    again = rank(agent.start(), 0, 1, **before)
    again.batch([event_row(3, "r")])
    again.batch([event_row(4, "r")])
    wait_for(lambda: len(hook.posts) > 1)
    assert [post["step"] for post in hook.posts] == [3, 4]

    restarted = rank(agent, 0, 1)  # another attempt: it is not stopped, and may fire at that step
    restarted.batch([event_row(3, "r")])
    assert [firing.step for firing in restarted.firings()] == [3]
    wait_for(lambda: len(hook.posts) == 3)


def test_a_webhook_that_hangs_or_fails_holds_nothing_up_and_stays_secret(agent, rank, hook):
    hook.code = 302
    hook.may_answer.clear()
    member = rank(agent.start(f"# was https://old.invalid/{PASSWORD}\n{hook.rule}"), 0, 1)
    member.batch([event_row(3, "r")])
    wait_for(lambda: hook.posts)
    member.commit()
    assert member.firings()
    hook.may_answer.set()
    assert "the webhook of rule 'r' failed" in wait_for(lambda: agent.status()["problems"])[0]
    assert len(hook.posts) == 1  # the redirect was not followed
    agent.write(
        hook.rule.replace('webhook = "', 'webhook = ["').replace(f'{PASSWORD}"', f'{PASSWORD}"]')
    )
    assert "must be a string" in wait_for(lambda: agent.status()["config_error"])
    shown = agent.cli("status").stdout + agent.cli("status", "--all", "--json").stdout
    agent.stop()
    kept = b"".join(path.read_bytes() for path in Path(agent.url).rglob("*") if path.is_file())
    assert b"[rule.r]" in kept
    assert PASSWORD not in shown + agent.log() + kept.decode("latin-1") + str(member.plans)
