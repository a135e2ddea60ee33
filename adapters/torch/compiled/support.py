"""Waits for the program to compile or export something, and only then loads the rest."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from debug_agent.adapters.core.frames import Library
from debug_agent.adapters.core.imports import ImportWatcher
from debug_agent.adapters.core.runtime import Runtime
from debug_agent.adapters.torch import compat
from debug_agent.adapters.torch.compiled.patches import Patches
from debug_agent.adapters.torch.hooks import Hiding
from debug_agent.adapters.torch.measure import Measurer
from debug_agent.adapters.torch.models import Models
from debug_agent.adapters.torch.outermost import Outermost
from debug_agent.adapters.torch.visits import Visits

if TYPE_CHECKING:
    from debug_agent.adapters.torch.compiled.arming import Arming
    from debug_agent.adapters.torch.compiled.compiler import Compiler
    from debug_agent.adapters.torch.compiled.runs import Runs

OURS = Library()


class CompileSupport:
    def __init__(
        self,
        runtime: Runtime,
        models: Models,
        visits: Visits,
        measurer: Measurer,
        outermost: Outermost,
    ) -> None:
        self.compiler: Compiler | None = None
        self._runtime = runtime
        self._models = models
        self._parts = visits, measurer, outermost
        self._runs: Runs | None = None
        self._arming: Arming | None = None
        self._loaded = False
        self._failure = ""
        self._patches = Patches()
        self._hiding = Hiding(lambda: [module for _, module in models.living_members()])
        self._watcher = ImportWatcher([compat.DYNAMO, compat.EXPORT], self._imported)
        self._watcher.start()

    def runs(self) -> "Runs | None":
        self._load()
        return self._runs

    def rebind(self) -> None:
        if self._runs is not None and self._arming is not None:
            self._arming.review_unseen()
            self._runs.bindings.review()

    def end_step(self) -> None:
        if self._runs is not None:
            self._runs.end_step()

    def remarks(self) -> list[str]:
        if self._failure:
            return [self._failure]
        return [] if self._arming is None else self._arming.remarks()

    def close(self) -> None:
        self._watcher.stop()
        self._patches.undo()
        self.compiler = self._runs = None

    def _imported(self, module: str) -> None:
        with self._runtime.guard:
            if module != compat.DYNAMO:
                self._patches.wrap(*compat.exporter(), self._export)
                return
            self._patches.wrap(*compat.frame_converter(), self._convert)
            if compat.has_compiled():
                self._load()

    def _convert(self, original: Callable[..., Any], converter: Any, frame: Any, *args: Any) -> Any:
        """Dynamo is offered every frame that starts under torch.compile, our hooks' too."""
        if OURS.holds(frame.f_code.co_filename):
            return compat.leave_to_python(with_callees=True)
        if compat.runs_optimizer_hooks(frame.f_code):  # the step inside is still compiled
            return compat.leave_to_python(with_callees=False)
        self._load()
        return original(converter, frame, *args)

    def _export(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._runtime.guard:
            self._hiding.hide()  # strict export cannot trace a call that has a global hook
        try:
            program = original(*args, **kwargs)
        finally:
            self._hiding.show()
        with self._runtime.guard:
            from debug_agent.adapters.torch.graphs.record import record_graph

            record_graph(program)
        return program

    def _load(self) -> None:
        if self._loaded:
            return
        self._loaded = True
        runtime, models = self._runtime, self._models
        with runtime.guard:
            self._failure = "compiled graphs cannot be probed in this version: see the problems"
            from debug_agent.adapters.torch.compiled.arming import Arming
            from debug_agent.adapters.torch.compiled.bindings import Bindings
            from debug_agent.adapters.torch.compiled.compiler import Compiler
            from debug_agent.adapters.torch.compiled.runs import Runs

            hiding = self._hiding
            self._arming = arming = Arming(runtime, models, hiding)
            self._runs = Runs(runtime, Bindings(runtime, models, arming), *self._parts)
            self.compiler = Compiler(runtime, models, arming, hiding)
            self.compiler.install(self._patches)
            self._failure = ""
