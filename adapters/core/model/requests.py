"""What a set of probes asks of one site, merged so that each tensor is handled once."""

from collections.abc import Mapping
from dataclasses import dataclass

from debug_agent.adapters.core.model.probes import Probes
from debug_agent.adapters.native._kernel import Gate

TENSOR_ACTIONS = frozenset({"stats", "checksum", "histogram", "dump", "print", "call", "watch"})
"""`watch` is the action of a rule's probe."""

# The bits of a gate, as in native/buffer.h.
_SUMMARY, _CHECKSUM, _STORE, _JUDGE, _NEEDS_PYTHON, _PYTHON_ON_ALARM = (1 << n for n in range(6))


def _with(action: str, probes: Probes) -> Probes:
    return tuple(state for state in probes if action in state.probe.actions)


def _without_shadows(probes: Probes) -> Probes:
    return tuple(state for state in probes if not state.is_shadow)


class TensorRequest:
    """What to do with one kind of tensor. It is not changed once made."""

    def __init__(
        self, probes: Probes, kind: str = "", *, callbacks: bool = True, shadows: bool = False
    ) -> None:
        self.probes = probes
        self._traced = None
        if not shadows and any(state.is_shadow for state in probes):
            self._traced = TensorRequest(probes, kind, callbacks=callbacks, shadows=True)
            probes = _without_shadows(probes)
        rules = [state.rule for state in probes if state.rule is not None]
        judging = [rule for rule in rules if rule.kind.reads_statistics]
        dumping = [rule for rule in judging if "dump" in rule.then]
        self.dump = _with("dump", probes)
        self.call = _with("call", probes) if callbacks else ()
        self.print = _with("print", probes)
        counting = _with("histogram", probes)
        self.stores_histogram = tuple(state for state in counting if state.rule is None)
        self.judges_histogram = tuple(s for s in counting if s.rule and kind in s.rule.tensors)
        self.histogram = bool(self.stores_histogram or self.judges_histogram)
        self.stats = bool(
            _with("stats", probes) or _with("checksum", probes) or self.stores_histogram
        )
        self.compared_for = [
            r.name for r in rules if r.kind.compared_by_agent and kind in r.tensors
        ]
        """The rules for which the agent compares the summary with other ranks'."""
        self.checksum = bool(_with("checksum", probes) or self.compared_for)
        self.judged = bool(judging)
        """Whether a rule in this process reads the summary."""
        self.dumping_rules = tuple(state for state in probes if state.rule in dumping)
        self.hold_bytes: int = max((rule.hold_bytes for rule in dumping), default=0)
        """How many bytes those rules may hold for their dumps; 0 if they make none."""
        if self._traced is not None:  # the inputs that are kept alive for a dump are traced too
            self.hold_bytes = self._traced.hold_bytes
        self.keeps_nonfinite = any(rule.when == "nonfinite" for rule in dumping)
        """Whether a back end that cannot ask us in time should copy a tensor with NaN or inf."""
        self.only_context = all(
            s.rule is not None and kind not in s.rule.tensors for s in self.probes
        )
        """Whether nobody asked for the tensor, and it only helps a rule to explain another."""
        self.needs_summary = bool(self.stats or self.print or judging or self.compared_for)
        self.needs_value = bool(self.dump or self.call)
        self.needs_python = bool(
            self.needs_value or self.print or self.compared_for or self.histogram
        )
        """Whether there is more to do than to add a reading to the step's buffer."""
        explains_inputs = any("input" in rule.probe.tensors for rule in judging)
        self.gate = Gate(
            _SUMMARY * self.needs_summary
            | _CHECKSUM * self.checksum
            | _STORE * self.stats
            | _JUDGE * self.judged
            | _NEEDS_PYTHON * self.needs_python
            | _PYTHON_ON_ALARM * explains_inputs,
            probes,
            tuple(state.limits for state in probes if state.limits is not None),
        )

    @property
    def traced(self) -> "TensorRequest":
        """What the graph must compute: this request, plus what its shadow probes ask for."""
        return self._traced or self


@dataclass(frozen=True, eq=False, slots=True)
class SiteRequest:
    """Everything that is asked of one site."""

    tensors: Mapping[str, TensorRequest]
    """By kind: those of `enums.TENSORS`, and input_grad."""
    trace: Probes
    name: Probes

    @classmethod
    def of(cls, probes: Probes) -> "SiteRequest":
        reading = [state for state in probes if state.probe.actions & TENSOR_ACTIONS]
        tensors = {
            kind: TensorRequest(tuple(s for s in reading if kind in s.probe.tensors), kind)
            for kind in {kind for state in reading for kind in state.probe.tensors}
        }
        return cls(tensors, _with("trace", _without_shadows(probes)), _with("name", probes))
