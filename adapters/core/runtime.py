"""All the state of one attached process, and the order in which things happen between steps."""

from collections import deque
from collections.abc import Mapping

from debug_agent.adapters.core.clock import Clock
from debug_agent.adapters.core.explain import Explainer
from debug_agent.adapters.core.frameworks import Frameworks
from debug_agent.adapters.core.guard import Guard, log
from debug_agent.adapters.core.identity import Launch, Placement
from debug_agent.adapters.core.link import Link
from debug_agent.adapters.core.plan import Plan, PlanError
from debug_agent.adapters.core.recorder import Callback, Recorder
from debug_agent.adapters.core.report import build_report
from debug_agent.adapters.core.rules.judge import Judge
from debug_agent.adapters.core.sites import Sites
from debug_agent.adapters.core.worker import Worker
from debug_agent.protos import wire_pb2 as wire
from debug_agent.protos.address import Address, AddressError

MAX_COMING_PLANS = 256
PATIENCE_SECONDS = 10.0
"""How long a flush waits without any progress."""


class Runtime:
    """It starts dormant, and connects when `connect` is called or the program first does work."""

    def __init__(
        self, run: str | None, rank: int | None, callbacks: Mapping[str, Callback]
    ) -> None:
        self.guard = Guard()
        self.clock = Clock()
        self.launch = Launch(run, rank, self.guard.report)
        self.sites = Sites(self.guard.report)
        self.judge = Judge(self)
        self.recorder = Recorder(self.clock, self.launch, self.guard, callbacks, self.judge)
        self.explainer = Explainer(self)
        self.reader = Worker("debug-agent reader", self.guard)
        """For adapters' jobs that wait for a device."""
        self.frameworks = Frameworks(lambda adapter: adapter(self), self.guard)
        self.plan = self.offered = Plan()
        self.plan_step = 0
        self.missed_step: int | None = None
        """The step that the plan in force was meant for, if it came too late for that."""
        self.rejection = ("", "")
        self.discovers = True
        """Whether models that were not given to `attach` become sites when they run."""
        self.dormant = True
        self.closed = False
        self.in_step = False
        self.tried = False
        """Whether a step has run to its end."""
        self.link: Link | None = None
        self._coming: deque[Plan] = deque(maxlen=MAX_COMING_PLANS)
        self._announced = ""
        self._model_has_run = False
        self._placement: Placement | None = None
        self.recorder.outbox.limit = self.plan.queue_row_bytes

    def connect(self) -> str:
        """Applies the agent's plan. Returns why there is none, or an empty string."""
        self.dormant = False
        if any(adapter.is_helper_process() for adapter in self.frameworks.adapters.values()):
            self.abandon()
            return ""
        self._identify()
        try:
            address = Address.from_environment()
            address.check_private()
        except AddressError as error:
            return str(error)
        self.link = Link(
            address, self.recorder.outbox, self.guard, self._offer, lambda: build_report(self)
        )
        if not self.link.start():
            return f"no agent answers at {address.text}; run `debug-agent start --config FILE`"
        self._prepare_step()
        return ""

    def wake(self) -> None:
        if self.dormant and (absent := self.connect()):
            warn_absent(absent)

    def begin_step(self) -> None:
        """Adapters call this before any work that may be a step's first."""
        if self.in_step:
            return
        self.wake()
        if not self.closed:
            self._prepare_step()
            self.in_step = True
            self._announce_plan()
            self.judge.begin_step()
            self.frameworks.each(lambda adapter: adapter.begin_step())

    def signal(self, source: str, owner: object = None, number: int | None = None) -> None:
        """Reports the end of a step according to `source`, which counts if it is the one in use."""
        self.wake()
        if not self.closed and self.clock.follows(source, owner):
            self._next_step(number)

    def model_called(self, model: object, name: str) -> None:
        """Reports that an outermost model or function is about to run.

        Where such calls count steps, one lasts until the next, so that it has its backward pass.
        """
        self.wake()
        if not self.closed and self.clock.follows("model", model, name):
            if self._model_has_run:
                self._next_step(None)
            elif self.in_step and self._coming:  # tracing has opened the step; nothing ran in it
                self._prepare_step()
                self._announce_plan()
            self._model_has_run = True
        self.begin_step()

    def list_sites(self) -> None:
        for site in self.sites.take_unlisted():
            self.recorder.row("sites", site.name, site.framework, site.type, site.source)

    def flush(self, patience: float = PATIENCE_SECONDS) -> bool:
        if self.link is None or self.closed:
            return self.dormant
        self._identify()
        self.frameworks.each(lambda adapter: adapter.flush())
        self.list_sites()
        self.explainer.tally()
        done = [self.reader.drain(patience), self.recorder.caller.drain(patience)]
        self.judge.settle(at_once=True)
        self.tried = self.tried or self.in_step
        return self.link.flush(patience) and all(done)

    def close(self) -> None:
        if self.closed:
            return
        self._end_step()
        self.frameworks.each(lambda adapter: adapter.finish())
        try:
            stored = self.flush()
        finally:
            self.closed = True
            self._shut_gates()
        self.reader.close()
        self.recorder.caller.close()
        if self.link is not None:
            self.link.close()
            if (
                not stored
                and self.link.ever_connected
                and (lost := self.recorder.outbox.unstored())
            ):
                log.warning("debug-agent: the agent did not confirm the last %d records", lost)

    def abandon(self) -> None:
        """Leaves a process that is no rank, such as a forked child, without sending anything."""
        self.closed = True
        self.recorder.budget.reset_after_fork()
        self._shut_gates()

    def _shut_gates(self) -> None:
        for site in self.sites.all():
            site.watch, site.watch_ops = None, False
        self.frameworks.close()

    def _offer(self, message: wire.Plan) -> None:
        """Runs on the link's thread; the plan is applied between steps."""
        try:
            plan = Plan.decode(message)
        except PlanError as error:
            self.rejection = (message.hash, str(error))
            return
        self.judge.responses.hear(plan)
        self._coming.append(plan)
        self.offered, self.rejection = plan, ("", "")

    def _next_step(self, number: int | None) -> None:
        self._end_step()
        self.clock.advance(number)
        self._model_has_run = False
        self._prepare_step()
        self.judge.responses.stopper.between_steps()

    def _end_step(self) -> None:
        if not self.in_step:
            return
        self.frameworks.each(lambda adapter: adapter.end_step())
        self.judge.end_step()
        self._identify()
        self.list_sites()
        self.explainer.tally(now=False)
        for state in self.sites.probes:
            state.end_step(self.clock.moment.step)
        self.in_step, self.tried = False, True

    def _prepare_step(self) -> None:
        self._identify()
        step = self.clock.moment.step
        plan = self._plan_for(step)
        if plan.hash != self.plan.hash:
            self.explainer.forget()
            self.clock.configure(plan.hash, plan.step_source)
            late = plan.from_step is not None and plan.from_step < step and bool(self.plan.hash)
            self.plan_step, self.missed_step = step, plan.from_step if late else None
        if plan is not self.plan:
            self.recorder.outbox.limit = plan.queue_row_bytes
            self.recorder.budget.limit = plan.queue_tensor_bytes
            self.judge.apply(plan)
            self.plan = plan
            self.sites.apply(plan, self.judge.states + self.judge.responses.late_dumps)
        if self.judge.responses.prepare(step):
            self.sites.apply(plan, self.judge.states + self.judge.responses.late_dumps)
        if self.sites.select(self.launch.identity, step):
            self.frameworks.each(lambda adapter: adapter.rebind())

    def _plan_for(self, step: int) -> Plan:
        """The newest plan whose step has come. Each of several quick edits has its own."""
        if not self._coming:
            return self.plan
        due = [plan for plan in list(self._coming) if (plan.from_step or 0) <= step]
        while due and self._coming.popleft() is not due[-1]:
            pass
        return due[-1] if due else self.plan

    def _announce_plan(self) -> None:
        """Waits for the plan's first work, by when the rank is known."""
        if self._announced != self.plan.hash:
            self._announced = self.plan.hash
            message, cause = f"config {self.plan.hash} took effect", "applied"
            if self.missed_step is not None:
                message, cause = f"{message}, too late for step {self.missed_step}", "late"
            self.recorder.event("config", message, cause=cause)

    def _identify(self) -> None:
        """Asks until a framework has answered: its process group may start after `attach`."""
        if self._placement is not None:
            return
        with self.guard:
            answers = (adapter.placement() for adapter in self.frameworks.adapters.values())
            self._placement = next((answer for answer in answers if answer is not None), None)
            if self._placement is None and self.tried:
                return  # the environment has had its say, and is slow to read
            before = self.launch.identity
            self.launch.update(self._placement)
            if self.launch.identity != before:
                self.sites.list_again()


def warn_absent(reason: str) -> None:
    log.warning(
        "debug-agent: %s. The program goes on, and is probed once an agent appears.", reason
    )
