import os

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "4"

import jax
import pytest


@pytest.fixture(params=["native", "portable"])
def path(request, monkeypatch):
    """Runs a test on both paths."""
    if request.param == "portable":
        monkeypatch.setenv("DEBUG_AGENT_PORTABLE", "1")
    return request.param


@pytest.fixture(params=["shardy", "gspmd"])
def partitioner(request):
    before = jax.config.jax_use_shardy_partitioner
    jax.config.update("jax_use_shardy_partitioner", request.param == "shardy")
    yield request.param
    jax.config.update("jax_use_shardy_partitioner", before)


@pytest.fixture
def compilations():
    """A list that grows with each compilation, by JAX's own count."""
    seen = []

    def listen(event, _seconds, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            seen.append(details["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)
