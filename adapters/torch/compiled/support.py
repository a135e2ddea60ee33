"""Waits for the program to compile or export something, and only then loads the rest."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from debug_agent.adapters.sdk import ImportWatcher, Runtime, is_ours
from debug_agent.adapters.torch import compat
from debug_agent.adapters.torch.modules.hooks import HookHider, has_only_ours
from debug_agent.adapters.torch.modules.models import Models
from debug_agent.adapters.torch.modules.open_calls import OpenCalls
from debug_agent.adapters.torch.native._visits import Visits
from debug_agent.adapters.torch.training.outermost import Outermost

if TYPE_CHECKING:
    from debug_agent.adapters.torch.compiled.arming import Arming
    from debug_agent.adapters.torch.compiled.compiler import Compiler
    from debug_agent.adapters.torch.compiled.graph_calls import GraphCalls


class CompileSupport:
    def __init__(
        self,
        runtime: Runtime,
        models: Models,
        visits: Visits,
        open_calls: OpenCalls,
        outermost: Outermost,
    ) -> None:
        self.compiler: Compiler | None = None
        self._runtime = runtime
        self._models = models
        self._visits = visits
        self._open_calls = open_calls
        self._outermost = outermost
        self._graph_calls: GraphCalls | None = None
        self._arming: Arming | None = None
        self._loaded = False
        self._failures: tuple[str, ...] = ()
        self._patches = runtime.frameworks.patches
        self._hider = HookHider(lambda: [module for _, module in models.living_members()])
        self._watcher = ImportWatcher([compat.DYNAMO, compat.EXPORT], self._imported)
        self._patches.on_undo(self._watcher.stop)
        self._watcher.start()

    def graph_calls(self) -> "GraphCalls | None":
        self._load()
        return self._graph_calls

    def rebind(self) -> None:
        if self._graph_calls is not None and self._arming is not None:
            self._arming.review_unseen()
            self._graph_calls.bindings.review()

    def end_step(self) -> None:
        if self._graph_calls is not None:
            self._graph_calls.end_step()

    def remarks(self) -> list[str]:
        return [*self._failures, *([] if self._arming is None else self._arming.remarks())]

    def close(self) -> None:
        self.compiler = self._graph_calls = None

    def _imported(self, module: str) -> None:
        if module == compat.DYNAMO:
            self._set_up("compiled modules", self._spare_the_warning)
            self._set_up("compiled graphs", self._follow_dynamo)
        else:
            self._set_up("exports", lambda: self._patches.wrap(*compat.exporter(), self._export))

    def _follow_dynamo(self) -> None:
        self._patches.wrap(*compat.frame_converter(), self._convert)
        if compat.has_compiled():
            self._load()

    def _set_up(self, what: str, install: Callable[[], None]) -> None:
        """A failure leaves no patch behind, and shows in `status`."""
        with self._runtime.guard, self._patches.all_or_nothing():
            install()
            return
        self._failures += (f"incompatible: {what} cannot be probed; see the problems",)

    def _spare_the_warning(self) -> None:
        """A compiled module warns of global hooks, which under `-W error` would raise."""
        self._patches.wrap(*compat.global_hook_check(), self._has_global_hooks)

    def _has_global_hooks(self, original: Callable[[], object]) -> object:
        with self._runtime.guard:
            if has_only_ours(compat.global_pre_hooks) and not compat.other_global_hooks():
                return False
        return original()

    def _convert(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Keeps Dynamo off our hooks: it is offered every frame that starts under torch.compile."""
        with self._runtime.guard:
            code = compat.offered_code(*args, **kwargs)
            if is_ours(code.co_filename):
                return compat.leave_to_python(with_callees=True)
            if compat.runs_optimizer_hooks(code):  # the step inside is still compiled
                return compat.leave_to_python(with_callees=False)
            self._load()
        return original(*args, **kwargs)

    def _export(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._runtime.guard:
            self._hider.hide()  # strict export cannot trace a call that has a global hook
        try:
            program = original(*args, **kwargs)
        finally:
            with self._runtime.guard:
                self._hider.show()
        with self._runtime.guard:
            from debug_agent.adapters.torch.graphs.record import record_graph

            record_graph(program)
        return program

    def _load(self) -> None:
        if not self._loaded:
            self._loaded = True
            self._set_up("compiled graphs", self._install)

    def _install(self) -> None:
        from debug_agent.adapters.torch.compiled.arming import Arming
        from debug_agent.adapters.torch.compiled.bindings import Bindings
        from debug_agent.adapters.torch.compiled.compiler import Compiler
        from debug_agent.adapters.torch.compiled.graph_calls import GraphCalls

        runtime, models, hider = self._runtime, self._models, self._hider
        guard, steps, sites = runtime.guard, runtime.steps, runtime.sites
        arming = Arming(steps, sites, models, hider)
        compiler = Compiler(
            guard, steps, runtime.recorder, runtime.explainer, models, arming, hider
        )
        compiler.install(self._patches)
        bindings = Bindings(sites, models, arming)
        self._graph_calls = GraphCalls(
            guard,
            steps,
            sites,
            runtime.notes,
            bindings,
            self._visits,
            self._open_calls,
            self._outermost,
        )
        self._arming, self.compiler = arming, compiler
