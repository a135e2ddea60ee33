"""A rule's `replay`: runs a launch again, op by op, to find the one that made its NaN or inf."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from debug_agent.adapters.jax import compat
from debug_agent.adapters.jax.lower.program import Program
from debug_agent.adapters.jax.replay import forward
from debug_agent.adapters.jax.replay.interpreter import CannotReplayError, Interpreter, Where
from debug_agent.adapters.jax.replay.origins import Origin, Value
from debug_agent.adapters.jax.run.history import NOT_SEEN, Launch, Suspected
from debug_agent.adapters.jax.run.sentinel import Fault
from debug_agent.adapters.jax.sources import library, own_work
from debug_agent.adapters.jax.trace.taps import NOTE
from debug_agent.adapters.sdk import (
    ROOT,
    Guard,
    Recorder,
    StepReadings,
    Worker,
    contextmanager,
    is_ours,
)
from debug_agent.diagnosis.nonfinite.origin import LOSS
from debug_agent.diagnosis.nonfinite.replay import Replay

MAX_FRAMES = 12
MAX_WAITING = 2
DISPATCH_SECONDS = 5.0
LOSS_COOLDOWN = 100
OUTSIDE_JIT = "the tensor was computed outside jit, or before the rule could keep its inputs"
BUSY = "earlier replays were still running"

Seen = tuple[str, str, str, str]
"""The site, tensor, path and phase that showed the fault."""

_STEEP = {"sqrt", "rsqrt", "cbrt", "pow", "log", "log1p", "asin", "acos", "acosh", "atanh", "atan2"}
"""The ops that have a point with no finite derivative."""
_FROM_HALF = {np.dtype(half): np.dtype("f4") for half in (jnp.float16, jnp.bfloat16)}
_FROM_SINGLE = {np.dtype("f4"): np.dtype("f8"), np.dtype("c8"): np.dtype("c16")}


class Replays:
    def __init__(self, guard: Guard, recorder: Recorder) -> None:
        self._recorder = recorder
        self._worker = Worker("debug-agent replay", guard)
        self._waiting: list[object] = []
        self._bad_loss_at: int | None = None
        self._blamed_until = -1
        """The serial number of the latest launch that the sentinel has found bad."""
        self._equations = 0
        self._closed = False

    def prepare(self) -> None:
        """Starts the thread, which Python would refuse to do for a firing at the program's exit."""
        self._worker.submit(lambda: None)

    def start_for_loss(self, readings: StepReadings) -> None:
        """Replays for a bad loss, which fires no rule if every watched tensor is finite."""
        step, latest = readings.ref.step, self._bad_loss_at
        self._bad_loss_at = step
        if (latest is None or step > latest + LOSS_COOLDOWN) and not readings.alarmed:
            self.start(readings, (ROOT, NOTE, LOSS, "forward"))

    def trace_back(self, fault: Fault, found: Callable[[Fault], None]) -> None:
        """Passes on the first bad launch of those that have led to `fault`, from any thread."""

        def search() -> None:
            try:
                first = fault
                with own_work(), _isolated():
                    first = forward.first_bad_launch(fault, since, self._run_whole)
            except Exception as error:  # noqa: BLE001  # the rule fires all the same
                first = replace(fault, launch=replace(fault.launch, missing_because=_reason(error)))
            finally:
                found(first)
                self._waiting.pop(0)

        since, self._blamed_until = self._blamed_until, fault.launch.serial
        if fault.launch.missing_because:
            found(fault)
        else:
            self._waiting.append(fault)
            self._worker.submit(search)

    def start(self, readings: StepReadings, seen: Seen) -> Replay | None:
        launches = [h for h in [*readings.launches] if seen in _keys(h.program)]
        replays = sum(isinstance(job, StepReadings) for job in self._waiting)
        if not launches or replays >= MAX_WAITING:
            return Replay("not run", BUSY if launches else OUTSIDE_JIT)
        readings.is_replayed = True
        self._waiting.append(readings)
        self._worker.submit(partial(self._run, readings, seen, launches))
        return None

    def wait(self, patience: float) -> None:
        """Waits for as long as the replays make progress."""
        while self._waiting:
            before = self._equations
            if not self._worker.drain(patience) and before == self._equations:
                return

    def close(self) -> None:
        self._closed = True
        self._worker.close()

    def _run(self, readings: StepReadings, seen: Seen, launches: Sequence[Suspected]) -> None:
        try:
            with own_work(), _isolated():
                result = self._replay(seen, launches)
        except Exception as error:  # noqa: BLE001  # a primitive may refuse to run on the host
            result = Replay("not run", _reason(error))
        self._recorder.replayed(readings, result)
        self._waiting.pop(0)

    def _replay(self, seen: Seen, launches: Sequence[Suspected]) -> Replay:
        for suspected in launches:
            if suspected.launch is None:
                suspected.has_returned.wait(DISPATCH_SECONDS)
            if (launch := suspected.launch) is None:
                raise CannotReplayError(NOT_SEEN)
            arguments = forward.arguments_of(launch, self._run_whole)
            search = partial(self._search, launch.program, arguments, seen)
            origin, dtypes = search({})
            if origin is None:
                continue
            precision: Literal["repeats", "gone", ""] = ""
            wider = _FROM_HALF if dtypes & _FROM_HALF.keys() else _FROM_SINGLE
            if dtypes & wider.keys() and not origin.was_given:
                with suppress(Exception):
                    precision = "repeats" if search(wider)[0] else "gone"
            found = _describe(origin, launch.program, seen)
            return found._replace(was_compiled=True, higher_precision=precision)
        return Replay("gone", was_compiled=True)

    def _search(
        self, program: Program, arguments: Sequence[Any], seen: Seen, wider: dict[Any, Any]
    ) -> tuple[Origin | None, set[Any]]:
        """Runs until the `seen` tensor is bad. A loss that was bad before it counts as well."""
        interpreter = Interpreter(partial(jax.device_put, device=_device()), wider, self._progress)
        origins, losses = interpreter.origins, list[Value]()
        for key, value in _values(interpreter, program, arguments):
            is_loss = key[1:3] in ((NOTE, LOSS), ("output", LOSS))
            if is_loss:
                losses.append(value)
            if key == seen and origins.first([value]):
                if origin := origins.first([value, *losses]):
                    origin.shows_after_backward = interpreter.has_gone_backward and not is_loss
                    if key[3] == "backward" or (key[0] == ROOT and program.differentiates):
                        origin.spares_loss = bool(losses) and not origins.first(losses)
                return origin, interpreter.dtypes
        return None, interpreter.dtypes

    def _run_whole(self, launch: Launch, arguments: Sequence[Any]) -> Sequence[Any]:
        self._progress()
        if launch.rerun is not None:
            return forward.execute(launch, arguments)
        interpreter = Interpreter(partial(jax.device_put, device=_device()), {}, self._progress)
        for _ in _values(interpreter, launch.program, arguments):
            pass
        return [value.array for value in interpreter.results]

    def _progress(self) -> None:
        self._equations += 1
        if self._closed:
            raise CannotReplayError("the program ended first")


def _values(
    interpreter: Interpreter, program: Program, arguments: Sequence[Any]
) -> Iterator[tuple[Seen, Value]]:
    """Runs the program. Yields the value of each tap, and then each result that is watched."""
    assert program.jaxpr is not None
    keys = _keys(program)
    for index, value in interpreter.run(program.jaxpr, arguments):
        yield keys[index], value
    for key, output in zip(keys[len(program.points) :], program.outputs, strict=True):
        yield key, interpreter.results[output.position]


def _keys(program: Program) -> list[Seen]:
    taps = [(p.site.name, p.tap.tensor, p.tap.path, p.tap.phase) for p in program.points]
    return taps + [(ROOT, o.tensor, o.path, o.phase) for o in program.outputs]


def _reason(error: Exception) -> str:
    if isinstance(error, CannotReplayError):
        return str(error)
    return f"it failed with {type(error).__name__}: {error}"[:500]


def _device() -> Any:
    """The host if possible: on an accelerator, a replay could take memory that training needs."""
    with suppress(RuntimeError):
        return jax.local_devices(backend="cpu")[0]
    return jax.local_devices()[0]


@contextmanager
def _isolated() -> Iterator[None]:
    """Puts this thread out of reach of the program's global settings."""
    with (
        compat.no_mesh(),
        jax.default_device(_device()),
        jax.enable_x64(True),
        jax.disable_jit(False),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.log_compiles(False),
        jax.transfer_guard("allow"),
        np.errstate(all="ignore"),
    ):
        yield


def _describe(origin: Origin, program: Program, seen: Seen) -> Replay:
    where: Where | None = origin.where
    if where is None:  # the tensor is an argument, or a constant
        return Replay("repeats", phase="forward", site=seen[0], was_given=origin.was_given)
    entry = where.position.entry
    modules = [outer for outer in entry.chain() if outer.kind == "module"]
    part: Literal["model", "loss", "update"] = "model"
    # JAX computes some factors of a derivative during the forward pass.
    is_derivative = where.is_differentiated and origin.spares_loss
    phase = "backward" if is_derivative or where.position.phase == "backward" else "forward"
    op = _differentiated_op(where) if phase == "backward" else origin.op
    if origin.shows_after_backward and not origin.meets_grad and not modules:
        part, phase = "update", "backward"  # even if it ran first, as a schedule may
    elif program.has_modules and not modules:
        part = "loss"
    # A loop around `jax.grad` is over batches. One inside the op's own module is not over layers.
    loops = [p for p in where.loops if p[0].is_differentiated or not program.differentiates]
    around = [p for p in loops if modules and modules[-1] not in p[0].position.entry.chain()]
    return Replay(
        "repeats",
        op=op,
        phase=phase,
        part=part,
        site=entry.name if part == "model" or entry.kind == "scope" else "",
        iteration=(around or loops)[-1][1] if loops else None,
        frames=_frames(where),
        operands=origin.operands,
        was_given=origin.was_given,
    )


def _differentiated_op(where: Where) -> str:
    """The user wrote `sqrt`, and would not recognise the division that is its derivative."""
    eqn = where.eqns[-1]
    written = compat.user_expression(eqn.source_info.traceback)
    for other in where.jaxpr.eqns if where.jaxpr and written else ():
        is_steep = other.primitive.name in _STEEP
        if is_steep and compat.user_expression(other.source_info.traceback) == written:
            return other.primitive.name
    return eqn.primitive.name


def _frames(where: Where) -> list[str]:
    """The op's own line, even in Flax or Optax, and then only the user's."""
    packages = library()
    frames = [
        (file, f"{file}:{line} in {name}")
        for eqn in reversed(where.eqns)
        for file, line, name in compat.user_frames(eqn.source_info.traceback)
        if not is_ours(file)
    ]
    shown = [text for i, (file, text) in enumerate(frames) if not i or not packages.holds(file)]
    return list(dict.fromkeys(shown))[:MAX_FRAMES]
