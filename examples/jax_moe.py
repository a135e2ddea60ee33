"""Trains a Flax mixture-of-experts transformer on four CPU devices, and edits its probes mid-run.

    python examples/jax_moe.py

It starts an agent of its own. Halfway, it adds router statistics and gradient dumps to the config
file, and JAX's own counter shows that nothing is compiled again.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from debug_agent import adapters
from debug_agent.adapters.jax import instrument
from debug_agent.agent import open_store

VOCABULARY, WIDTH, EXPERTS, BATCH, LENGTH = 32, 32, 4, 8, 16

BEFORE = "[store]\n"
AFTER = """[store]

[probe.router]
match = "**.router"

[probe.gradients]
match = "block_*.moe"
actions = ["dump"]
tensors = ["grad"]
limit = 2
"""


class Mixture(nn.Module):
    """Each token goes to its two best experts."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        logits = nn.Dense(EXPERTS, name="router")(x)
        chosen = logits >= jax.lax.top_k(logits, 2)[0][..., -1:]
        gates = jax.nn.softmax(logits, where=chosen)
        init = nn.initializers.normal(WIDTH**-0.5)
        up = self.param("up", init, (EXPERTS, WIDTH, 2 * WIDTH))
        down = self.param("down", init, (EXPERTS, 2 * WIDTH, WIDTH))
        with jax.named_scope("experts"):
            hidden = nn.gelu(jnp.einsum("btd,edh->bteh", x, up))
            return jnp.einsum("bteh,ehd->btd", hidden * gates[..., None], down)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        mask = nn.make_causal_mask(x[..., 0])
        x = x + nn.MultiHeadAttention(2, name="attention")(nn.LayerNorm()(x), mask=mask)
        return x + Mixture(name="moe")(nn.LayerNorm()(x))


class Transformer(nn.Module):
    layers: int

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = nn.Embed(VOCABULARY, WIDTH, name="embed")(tokens)
        for number in range(self.layers):
            x = Block(name=f"block_{number}")(x)
        return nn.Dense(VOCABULARY, name="head")(x)


@contextmanager
def own_agent(config: Path) -> Iterator[None]:
    with tempfile.TemporaryDirectory() as private:
        os.environ["DEBUG_AGENT_ADDRESS"] = f"unix:{private}/agent.sock"
        command = [sys.executable, "-m", "debug_agent.agent", "start", "--config", str(config)]
        with subprocess.Popen(command) as agent:
            try:
                while not Path(private, "agent.sock").exists() and agent.poll() is None:
                    time.sleep(0.05)
                adapters.attach(required=True)
                yield
            finally:
                adapters.detach()
                agent.terminate()


def train(config: Path, layers: int, steps: int) -> None:
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("data", "expert"))
    model, optimizer = Transformer(layers), optax.adam(3e-3)

    def initial() -> Any:
        weights = model.init(jax.random.key(0), jnp.zeros((1, LENGTH), int))
        return weights, optimizer.init(weights)

    def placement(path: Any, _: Any) -> jax.NamedSharding:
        is_expert = getattr(path[-1], "key", "") in ("up", "down")
        return jax.NamedSharding(mesh, jax.P("expert") if is_expert else jax.P())

    def train_step(state: Any, tokens: jax.Array) -> tuple[Any, jax.Array]:
        def loss_of(weights: Any) -> jax.Array:
            logits = model.apply(weights, tokens[:, :-1])
            return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

        loss, gradients = jax.value_and_grad(loss_of)(state[0])
        updates, moments = optimizer.update(gradients, state[1])
        return (optax.apply_updates(state[0], updates), moments), loss

    shardings = jax.tree.map_with_path(placement, jax.eval_shape(initial))
    state = jax.jit(initial, out_shardings=shardings)()
    step = jax.jit(instrument(train_step), out_shardings=(shardings, None), donate_argnums=0)
    chance = np.random.default_rng(0)

    def run(count: int) -> float:
        nonlocal state
        for _ in range(count):  # the task: count upwards from a random token
            tokens = (chance.integers(VOCABULARY, size=(BATCH, 1)) + range(LENGTH + 1)) % VOCABULARY
            state, loss = step(
                state, jax.device_put(tokens, jax.NamedSharding(mesh, jax.P("data")))
            )
        return float(loss)

    compilations: list[str] = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, _, **__: compilations.extend([event] * ("backend_compile" in event))
    )
    print(f"loss at first: {run(1):.3f}")
    run(steps)
    print(f"compilations before the edit: {len(compilations)}")
    compilations.clear()

    config.write_text(AFTER)
    store = open_store(config.parent / "runs")
    while not len(store.query("FROM stats LIMIT 1")):  # training goes on while the edit arrives
        run(steps)
        adapters.flush()
    print(f"loss at last: {run(steps):.3f}")
    print(f"compilations after the edit: {len(compilations)}")

    adapters.flush()
    latest = "FROM merged_stats WHERE step = (SELECT max(step) FROM stats) ORDER BY seq"
    for row in store.query(latest).to_pylist():
        print(f"step {row['step']} {row['site']}: std {row['std']:.3f} over {row['shards']} shards")
    dump = store.query("FROM dumps ORDER BY seq LIMIT 1").to_pylist()[0]
    print(f"gradient of {dump['site']}, reassembled: {store.load(dump).shape}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--steps", type=int, default=20, help="before and after the edit")
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)
    with tempfile.TemporaryDirectory() as directory:
        config = Path(directory, "probes.toml")
        config.write_text(BEFORE)
        with own_agent(config):
            train(config, options.layers, options.steps)


if __name__ == "__main__":
    main()
