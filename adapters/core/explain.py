"""`[explain]`: why graphs ran and were compiled. Adapters find the cause; this records it."""

import sys
import threading
import time
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from debug_agent.adapters.core.runtime import Runtime

MAX_DISTINCT = 4096
TALLY_SECONDS = 5.0

Kind = Literal["execution", "compilation", "graph_break"]


class Explanation(NamedTuple):
    kind: Kind
    cause: str
    """A few words, the same whenever the reason is."""
    message: str
    frames: str
    graph: str


class Explainer:
    """The first of equal explanations is printed and stored; the rest become rows with a count."""

    def __init__(self, runtime: "Runtime") -> None:
        self._runtime = runtime
        self._lock = threading.RLock()
        self._seen: set[Explanation] = set()
        self._repeats: Counter[Explanation] = Counter()
        self._durations: Counter[Explanation] = Counter()
        self._tallied = time.monotonic()

    def wants(self, kind: Kind) -> bool:
        """Ask before doing the work of finding a cause. It can change between steps."""
        judge = self._runtime.judge
        for_a_rule = kind == "compilation" and bool(judge.states and judge.live("recompiles"))
        return for_a_rule or self._is_asked_for(kind)

    def explain(
        self,
        kind: Kind,
        cause: str,
        message: str,
        frames: Sequence[str] = (),
        graph: str = "",
        duration_ns: int | None = None,
    ) -> None:
        """`frames` are as from `Library.frames`: innermost first, each `file:line in name`."""
        found = Explanation(kind, cause, message, "\n".join(frames), graph)
        if kind == "compilation":
            line = frames[0].rpartition(" in ")[0] if frames else ""
            self._runtime.judge.compiled(line, f"{cause}: {message}", found.frames)
        if not self._is_asked_for(kind):
            return
        with self._lock:
            if found in self._seen:
                self._repeats[found] += 1
                self._durations[found] += duration_ns or 0
                return
            if len(self._seen) >= MAX_DISTINCT:
                self.forget()
            self._seen.add(found)
        self._store(found, 1, duration_ns)
        rank = self._runtime.launch.identity.rank
        if self._runtime.plan.explain.prints_on(rank):
            head = f"[rank {rank} step {self._runtime.clock.moment.step}] {kind}: {cause}"
            lines = [head + (f" (graph {graph})" if graph else ""), *message.splitlines(), *frames]
            sys.stdout.write("\n    ".join(lines) + "\n")
            sys.stdout.flush()

    def tally(self, *, now: bool = True) -> None:
        """Stores the repeats so far; unless `now`, only if that was last done a while ago."""
        if self._repeats and (now or time.monotonic() > self._tallied + TALLY_SECONDS):
            with self._lock:
                repeats, durations = self._repeats, self._durations
                self._repeats, self._durations = Counter(), Counter()
                self._tallied = time.monotonic()
            for found, count in repeats.items():
                self._store(found, count, durations[found] or None)

    def forget(self) -> None:
        """Has everything printed afresh, as after an edit."""
        self.tally()
        self._seen.clear()

    def _is_asked_for(self, kind: Kind) -> bool:
        explain = self._runtime.plan.explain
        return explain.executions if kind == "execution" else explain.compilations

    def _store(self, found: Explanation, count: int, duration_ns: int | None) -> None:
        self._runtime.recorder.event(
            found.kind,
            found.message,
            cause=found.cause,
            frames=found.frames or None,
            graph=found.graph or None,
            count=count,
            duration_ns=duration_ns,
        )
