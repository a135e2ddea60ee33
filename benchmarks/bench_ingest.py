"""One agent takes 64 simulated ranks: its rate, its CPU time and its memory."""

import asyncio
import statistics
import tempfile
import time
import uuid
from collections.abc import AsyncIterator
from pathlib import Path

import grpc
import numpy as np

from benchmarks.measure import QUICK, cpu_seconds, judge, megabytes
from debug_agent.adapters.core.model.clock import StepRef
from debug_agent.adapters.core.model.slots import TensorKey
from debug_agent.adapters.core.transport.rows import encode_tables
from debug_agent.protos import wire_pb2 as wire
from debug_agent.protos.address import Address
from debug_agent.protos.protocol import PROTOCOL
from debug_agent.protos.summary import MEASURED, NUMPY_FIELDS, Summary
from debug_agent.protos.tables import ROW_BYTES
from tests.harness import Agent

RANKS = 64
ROWS_PER_SECOND = 200_000
SECONDS = 4 if QUICK else 60
TENSORS = 450
"""In a step of the simulated model. Batches are cut by time, so they start anywhere in a step."""
BATCH_ROWS = 300
QUEUE_ROWS = (64 << 20) // ROW_BYTES
"""What a process holds by default before it drops records."""
MAX_MEGABYTES = 400
ATTACH = "/debug_agent.v1.Agent/Attach"


class Rank:
    """It sends bytes that it has put together by hand, to leave the processor to the agent."""

    def __init__(self, address: Address, number: int) -> None:
        self.sent = self.acknowledged = self.dropped = 0
        self._identity = wire.Identity(run="ingest", rank=number)
        self._outgoing: asyncio.Queue[bytes | None] = asyncio.Queue()
        own_connection = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
        self._channel = grpc.aio.insecure_channel(address.target, own_connection)
        hello = wire.Hello(stream=uuid.uuid4().hex, host="bench", protocol=PROTOCOL)
        self._outgoing.put_nowait(wire.Up(hello=hello).SerializeToString())
        self._conversation = asyncio.create_task(self._converse())

    def send(self, table: bytes) -> None:
        if (self.sent - self.acknowledged + 1) * BATCH_ROWS > QUEUE_ROWS:
            self.dropped += BATCH_ROWS
            return
        self.sent += 1
        step = self.sent * BATCH_ROWS // TENSORS
        report = wire.Report(identity=self._identity, step=step, world_size=RANKS)
        batch = wire.Batch(sequence=self.sent, identity=self._identity).SerializeToString()
        batch += field(wire.Batch.TABLES_FIELD_NUMBER, table)
        self._outgoing.put_nowait(wire.Up(report=report).SerializeToString())
        self._outgoing.put_nowait(field(wire.Up.BATCH_FIELD_NUMBER, batch))

    async def close(self) -> None:
        self._outgoing.put_nowait(None)
        await self._conversation
        await self._channel.close()

    async def _converse(self) -> None:
        attach = self._channel.stream_stream(ATTACH, response_deserializer=wire.Down.FromString)
        async for message in attach(self._messages()):
            self.acknowledged = max(self.acknowledged, message.acknowledged)

    async def _messages(self) -> AsyncIterator[bytes]:
        while (message := await self._outgoing.get()) is not None:
            yield message


class Tables:
    """Batches of fresh random figures, which compress no better than real ones."""

    def __init__(self) -> None:
        self._chance = np.random.default_rng(0)
        self._cuts = [self._cut(start) for start in range(0, TENSORS, 150)]

    def make(self, number: int) -> bytes:
        seq = np.arange(number * BATCH_ROWS, (number + 1) * BATCH_ROWS)
        summaries = np.zeros(BATCH_ROWS, NUMPY_FIELDS)
        summaries["numel"], summaries["flags"] = 8 * 1024 * 768, MEASURED
        for name in ("min", "max", "mean", "std", "l2"):
            summaries[name] = self._chance.standard_normal(BATCH_ROWS)
        fresh = {"step": seq // TENSORS, "seq": seq, "time": time.time_ns() + seq % TENSORS * 9000}
        columns = [wire.Column(name=name, data=data.tobytes()) for name, data in fresh.items()]
        columns.append(wire.Column(name="summary", data=summaries.tobytes()))
        return self._cuts[seq[0] % TENSORS // 150] + wire.Table(columns=columns).SerializeToString()

    def _cut(self, start: int) -> bytes:
        """The columns that recur."""
        moment, rows = StepRef(0, "0123456789ab"), []
        for place in (n % TENSORS for n in range(start, start + BATCH_ROWS)):
            site = f"transformer.h.{place // 10}.mlp.layer{place % 10}"
            subject = TensorKey(site, "output", "", "forward", "bfloat16", (8, 1024, 768))
            rows.append(("stats", moment, 0, 0, subject, 0, Summary(0).pack()))
        (table,) = encode_tables(rows)
        kept = [column for column in table.columns if column.name in ("config", "subject", "call")]
        return wire.Table(name=table.name, rows=table.rows, columns=kept).SerializeToString()


def field(number: int, message: bytes) -> bytes:
    """An encoded message as a field of another: it is laid out like a Chunk's data."""
    return bytes([number << 3 | 2]) + wire.Chunk(data=message).SerializeToString()[1:]


async def measure(agent: Agent) -> None:
    pid, tables = agent.process.pid, Tables()
    ranks = [Rank(Address.parse(agent.address), number) for number in range(RANKS)]
    memory, began, cpu = [], time.monotonic(), cpu_seconds(pid)
    rounds = -(-SECONDS * ROWS_PER_SECOND // (RANKS * BATCH_ROWS))
    for number in range(rounds):
        await asyncio.sleep(max(began + number * SECONDS / rounds - time.monotonic(), 0))
        for rank in ranks:
            rank.send(tables.make(number))
        memory.append(megabytes(pid, "VmRSS"))
    sending = max(time.monotonic() - began, SECONDS)
    behind = max(rank.sent - rank.acknowledged for rank in ranks) * SECONDS / rounds
    await asyncio.gather(*(rank.close() for rank in ranks))
    cpu, peak = cpu_seconds(pid) - cpu, megabytes(pid, "VmHWM")
    (stored,) = agent.values("SELECT count(*) FROM stats")
    lost, rate = rounds * RANKS * BATCH_ROWS - stored, stored / sending
    size = sum(path.stat().st_size for path in Path(agent.url).rglob("*.parquet"))
    middle, late = (statistics.median(memory[rounds * n // 3 :][: rounds // 3]) for n in (1, 2))
    flat = judge(late <= 1.1 * middle, "at most 1.1x")
    print(f"\nOne agent, {RANKS} ranks, batches of {BATCH_ROWS} rows, {SECONDS} s")
    for name, figure, verdict in (
        ("rows stored a second", f"{rate:,.0f}", judge(rate >= ROWS_PER_SECOND, "200,000")),
        ("rows dropped or lost", lost, judge(lost == 0, "0")),
        ("not yet stored at the end", f"{behind:.1f} s", judge(behind <= 5, "at most 5 s")),
        ("peak memory", f"{peak:.0f} MB", judge(peak < MAX_MEGABYTES, "under 400 MB")),
        ("memory, last third over middle third", f"{late / middle:.3f}x", flat),
        ("agent's CPU time for each row", f"{cpu / stored * 1e6:.2f} us", ""),
        ("store's size for each row", f"{size / stored:.0f} B", ""),
    ):
        print(f"  {name:44}{figure:>14}  {verdict}".rstrip(), flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        agent = Agent(directory)
        # As users run it: the other benchmarks' settings keep memory from being given back.
        agent.env |= dict.fromkeys(["MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_"])
        try:
            asyncio.run(measure(agent.start()))
        finally:
            agent.close()


if __name__ == "__main__":
    main()
