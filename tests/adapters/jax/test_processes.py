"""Whole programs, each in a process of its own."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest

from tests.harness import PATIENCE, ROOT, free_port
from tests.reference import assert_statistics

DUMPS = '[probe.all]\nmatch = "**"\nactions = ["stats", "dump"]'


def test_the_example_switches_probes_on_without_a_recompile(agent):
    example = ROOT / "examples/jax_moe.py"
    output = agent.execute([sys.executable, example, "--layers", "1", "--steps", "3"]).stdout
    assert "compilations before the edit: 1\n" in output
    assert "compilations after the edit: 0\n" in output
    assert re.search(r"block_0\.moe\.router: std \S+ over \d shards", output)
    assert "gradient of block_0.moe, reassembled: (8, 16, 32)" in output
    first, last = map(float, re.findall(r"loss at \w+: (\S+)", output))
    assert last < first


def test_two_processes_write_the_shards_of_one_array(agent):
    script = agent.script("""
        import sys, jax, numpy as np
        from debug_agent import adapters
        adapters.attach()
        jax.distributed.initialize(
            sys.argv[1], 2, int(sys.argv[2]), coordinator_bind_address=sys.argv[1]
        )
        sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ["a"]), jax.P("a"))
        whole = np.arange(24.0).reshape(8, 3)
        x = jax.make_array_from_callback(whole.shape, sharding, whole.__getitem__)
        jax.jit(lambda x: adapters.inspect(2 * x, "h"))(x)
    """)
    agent.start(DUMPS)
    address, env = f"127.0.0.1:{free_port()}", {"JAX_NUM_CPU_DEVICES": 2}
    ranks = [
        agent.spawn([sys.executable, script, address, rank], env, stderr=subprocess.PIPE)
        for rank in "01"
    ]
    for rank in ranks:
        errors = rank.communicate(timeout=PATIENCE)[1]
        assert rank.returncode == 0, errors
    dumps = agent.rows('FROM dumps ORDER BY shard."offset"')
    places = [(row["rank"], row["shard"]["offset"][0]) for row in dumps]
    assert places == [(0, 0), (0, 2), (1, 4), (1, 6)]
    expected = 2 * np.arange(24.0).reshape(8, 3)
    np.testing.assert_array_equal(agent.store().load(dumps[0]), expected)
    (merged,) = agent.rows("FROM merged_stats")
    assert_statistics(merged, expected)


def test_run_instruments_an_unchanged_program(agent):
    script = agent.script("""
        import flax.linen as nn, jax, numpy as np
        model, x = nn.Sequential([nn.Dense(3), nn.tanh, nn.Dense(1)]), np.ones((2, 3), "f")
        weights = jax.jit(model.init)(jax.random.key(0), x)

        @jax.jit
        def train(weights):
            loss, grads = jax.value_and_grad(lambda w: (model.apply(w, x) ** 2).mean())(weights)
            return jax.tree.map(lambda w, g: w - 0.1 * g, weights, grads), loss

        for _ in range(3):
            weights, loss = train(weights)
            print(loss)
    """)
    agent.write('[probe.all]\nmatch = "**"')
    losses = list(map(float, agent.run(sys.executable, script).stdout.split()))
    rows = agent.rows("FROM stats ORDER BY seq")
    sites = ["layers_0", "layers_2", "<root>"]
    assert [(r["step"], r["site"]) for r in rows] == [(n, s) for n in range(3) for s in sites]
    np.testing.assert_allclose([row["l2"] ** 2 / 2 for row in rows[2::3]], losses, rtol=1e-5)


@pytest.mark.parametrize(
    ("config", "portable"),
    [(DUMPS, 0), ('[probe.all]\nmatch = "**"', 1)],
    ids=["native", "portable"],
)
def test_an_executable_from_the_persistent_cache_reports_under_the_new_names(
    agent, config, portable
):
    source = """
        import sys, jax, numpy as np
        from debug_agent import adapters
        jax.config.update("jax_compilation_cache_dir", "cache")
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        jax.monitoring.register_event_listener(lambda event, **_: print(event))
        adapters.attach(run=sys.argv[1])
        sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ["a"]), jax.P("a"))
        x = jax.device_put(np.arange(4.0), sharding)
        jax.jit(lambda x: adapters.inspect(2 * x, sys.argv[1]))(x)
    """
    agent.env["DEBUG_AGENT_PORTABLE"] = portable
    agent.start(config)
    assert "cache_hits" not in agent.python(source, "old").stdout
    assert "cache_hits" in agent.python(source, "new").stdout
    rows = agent.values('SELECT site, shard."offset"[1], max FROM stats ORDER BY max', run="new")
    assert rows == [("new", i, 2 * i) for i in range(4)]


PLANS = [
    "",
    '[probe.first]\nmatch = "up"\nranks = "0"\nactions = ["stats", "dump"]\nlimit = 1',
    '[probe.eager]\nmatch = "eager"\nranks = "1"\n'
    '[probe.ops]\nmatch = "up"\nop = "mul"\nenabled = false\n'
    '[rule.big]\nmatch = "down"\nwhen = "threshold"\nabove = 100\n'
    'then = ["dump", "enable"]\nenable = "ops"',
    '[probe.last]\nmatch = "up"\nranks = "1"',
]


def test_all_hosts_compile_the_same_programs_through_edits_and_firings(agent):
    """Only rank 0's shard is large enough for the rule."""
    script = agent.script("""
        import hashlib, json, sys, jax, numpy as np
        from debug_agent import adapters
        from debug_agent.adapters.core.session import session
        from debug_agent.adapters.jax import instrument
        jax.distributed.initialize(
            sys.argv[1], 2, int(sys.argv[2]), coordinator_bind_address=sys.argv[1]
        )
        adapters.attach()
        compiled, steps = [], session.runtime.steps
        jax.monitoring.register_event_duration_secs_listener(
            lambda event, _, fun_name="": "backend_compile" in event and compiled.append(fun_name)
        )
        sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ["a"]), jax.P("a"))
        x = jax.make_array_from_callback((2,), sharding, np.float32([1000, 1]).__getitem__)

        @jax.jit
        @instrument
        def train(x):
            with jax.named_scope("up"):
                x = 2 * x
            with jax.named_scope("down"):
                return x - 1

        def step():
            adapters.inspect(train(x), "eager")
            text = hashlib.sha256(train.lower(x).as_text().encode()).hexdigest()
            adapters.flush()
            adapters.step()
            return text

        for plan in map(str.strip, sys.stdin):
            while steps.plan.hash != plan:
                step()
            print(json.dumps([sorted({step() for _ in range(4)}), compiled]), flush=True)
    """)
    unarmed = "[compile]\narm = []\n"
    agent.start(unarmed)
    address = f"127.0.0.1:{free_port()}"
    env = {"JAX_NUM_CPU_DEVICES": 1, "DEBUG_AGENT_PORTABLE": 1}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    ranks = [agent.spawn([sys.executable, script, address, rank], env, **pipes) for rank in "01"]
    texts = []
    for plan in PLANS:
        wanted = agent.edit(unarmed + plan)
        for rank in ranks:
            print(wanted, file=rank.stdin, flush=True)
        first, second = (json.loads(next(x for x in r.stdout if x[:2] == "[[")) for r in ranks)
        assert first == second
        texts += first[0]
    assert len(texts) == len(set(texts)) == len(PLANS)
    for rank in ranks:
        rank.stdin.close()
    assert [rank.wait(PATIENCE) for rank in ranks] == [0, 0]
    dumps = agent.values("SELECT rank, site, step FROM dumps")
    of_rank = [{(site, step) for rank, site, step in dumps if rank == n} for n in (0, 1)]
    assert {site for site, _ in of_rank[0]} == {"down", "up"}
    # Both ranks dump the rule's site again at an agreed step, unless the last edit comes first.
    assert of_rank[1] < {(site, step) for site, step in of_rank[0] if site == "down"}
    measured = set(agent.values("SELECT rank, site FROM stats"))
    assert measured >= {(0, "up:mul#0"), (1, "eager"), (1, "up")}
