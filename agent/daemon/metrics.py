"""Prometheus metrics: the agent's own, each rank's, and the latest statistics of chosen probes."""

import asyncio
import logging
import socket
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any

from debug_agent.agent.config import schema
from debug_agent.agent.daemon.blocking import in_background
from debug_agent.agent.daemon.decode import Rows
from debug_agent.agent.daemon.peers import Origin
from debug_agent.protos import wire_pb2 as wire
from debug_agent.protos.summary import MEASURED, STATISTICS, Summary

log = logging.getLogger("debug_agent")

PREFIX = "debug_agent_"
SCRAPE_SECONDS = 5.0
_TENSOR_LABELS = ("run", "rank", "probe", "site", "tensor", "path", "phase", "device")

Labels = tuple[str, ...]
Family = tuple[str, str, Labels, list[tuple[Labels, float]]]
"""A name, a line of help, label names and samples. The name of a counter ends in `_total`."""


class MetricsExporter:
    def __init__(self, status: Callable[[], wire.Status], received: Mapping[str, int]) -> None:
        self.problem = ""
        self._status = status
        self._received = received
        self._loop = asyncio.get_running_loop()
        self._settings = schema.Metrics()
        self._probes: dict[str, schema.Probe] = {}
        self._server: Any = None
        self._latest: dict[Labels, tuple[int, bytes]] = {}
        self._left_out = 0
        self._labels = lru_cache(maxsize=1 << 15)(self._find_labels)

    def configure(self, config: schema.Config) -> None:
        before, self._settings = self._settings, config.metrics
        probes = {name: config.probe[name] for name in config.metrics.probes}
        if probes != self._probes or config.metrics != before:
            self._probes = probes
            self._latest.clear()
            self._labels.cache_clear()
        if config.metrics.listen != before.listen or self.problem:
            self.close()
            self._listen(config.metrics.listen)

    def observe(self, run: str, origin: Origin, tables: Mapping[str, Rows]) -> None:
        if not self._probes or (stats := tables.get("stats")) is None:
            return
        indices, _, subjects = stats.columns["subject"]
        steps, summaries = stats.columns["step"].values, stats.columns["summary"].values
        for index, row in {index: row for row, index in enumerate(indices.tolist())}.items():
            if (labels := self._labels(subjects[index])) is None:
                continue
            key = (run, str(origin.rank), *labels)
            if key in self._latest or len(self._latest) < self._settings.max_series:
                self._latest[key] = int(steps[row]), summaries[row].tobytes()
            else:
                self._left_out += 1

    def collect(self) -> Iterator[Any]:
        """Runs on a thread of the HTTP server."""
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        status, latest, received = asyncio.run_coroutine_threadsafe(
            self._snapshot(), self._loop
        ).result(SCRAPE_SECONDS)
        families = (*self._of_the_agent(status, received), *_of_ranks(status), *_of_tensors(latest))
        for name, meaning, labels, samples in families:
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = kind(PREFIX + name, meaning, labels=labels)
            for values, number in samples:
                family.add_metric(values, number)
            yield family

    def close(self) -> None:
        if (server := self._server) is not None:
            self._server = None
            server.socket.shutdown(socket.SHUT_RDWR)  # frees the port now; the rest takes a while
            in_background(lambda: (server.shutdown(), server.server_close()))

    def _listen(self, address: str | None) -> None:
        self.problem = ""
        if address is None:
            return
        import prometheus_client

        registry = prometheus_client.CollectorRegistry()
        registry.register(self)
        prometheus_client.ProcessCollector(registry=registry)
        host, _, port = address.rpartition(":")
        try:
            self._server, _ = prometheus_client.start_http_server(
                int(port), host.strip("[]"), registry
            )
        except (OSError, UnicodeError) as error:
            self.problem = f"cannot serve metrics at {address}: {error}; change [metrics] listen"
            log.error("%s", self.problem)

    async def _snapshot(
        self,
    ) -> tuple[wire.Status, dict[Labels, tuple[int, bytes]], dict[str, int]]:
        status = self._status()
        attached = _attached(status)
        self._latest = {key: value for key, value in self._latest.items() if key[:2] in attached}
        return status, dict(self._latest), dict(self._received)

    def _find_labels(self, encoded: bytes) -> Labels | None:
        subject = wire.Subject.FromString(encoded)
        for name, probe in self._probes.items():
            if subject.tensor in probe.tensors and probe.selector.covers(subject.site, ""):
                place = (subject.site, subject.tensor, subject.path, subject.phase)
                return (name, *place, subject.shard.device)
        return None

    def _of_the_agent(self, status: wire.Status, received: Mapping[str, int]) -> Iterator[Family]:
        about = (status.version, status.config_hash)
        yield "info", "Always 1.", ("version", "config"), [(about, 1)]
        for name, meaning, number in (
            ("config_error", "1 if the last edit was refused.", bool(status.config_error)),
            ("store_error", "1 while the store lacks records.", bool(status.store_error)),
            ("spooled_bytes", "What waits on local disk for the store.", status.spooled_bytes),
            ("ranks", "Attached processes.", len(_attached(status))),
            ("series_left_out_total", "Readings past [metrics] max_series.", self._left_out),
        ):
            yield name, meaning, (), [((), number)]
        rows: list[tuple[Labels, float]] = [((table,), n) for table, n in received.items()]
        yield "received_rows_total", "Rows that this agent has received.", ("table",), rows


def _attached(status: wire.Status) -> dict[Labels, wire.Report]:
    reports = (process.report for process in status.processes if process.connected)
    return {(report.identity.run, str(report.identity.rank)): report for report in reports}


def _of_ranks(status: wire.Status) -> Iterator[Family]:
    reports, who = _attached(status).items(), ("run", "rank")
    for name, meaning, field in (
        ("step", "The rank's step.", "step"),
        ("records_total", "Records that the rank has made.", "records"),
        ("dropped_total", "Records that the rank has dropped.", "dropped"),
        ("queued_bytes", "What the rank holds for the agent.", "queued_bytes"),
    ):
        yield name, meaning, who, [(key, getattr(report, field)) for key, report in reports]
    for kind in ("probe", "rule"):
        fired: list[tuple[Labels, float]] = [
            ((*key, own.name), own.fired)
            for key, report in reports
            for own in getattr(report, f"{kind}s")
        ]
        yield f"{kind}_fired_total", f"How often the {kind} has fired.", (*who, kind), fired


def _of_tensors(latest: Mapping[Labels, tuple[int, bytes]]) -> Iterable[Family]:
    steps: list[tuple[Labels, float]] = [(key, step) for key, (step, _) in latest.items()]
    yield "tensor_step", "The step of a tensor's latest statistics.", _TENSOR_LABELS, steps
    summaries = [(key, Summary.unpack(packed)) for key, (_, packed) in latest.items()]
    for figure in STATISTICS:
        samples = [(key, getattr(s, figure)) for key, s in summaries if s.flags & MEASURED]
        yield f"tensor_{figure}", f"The column {figure} of stats.", _TENSOR_LABELS, samples
