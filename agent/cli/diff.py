import time
from collections.abc import Callable
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from debug_agent.agent.cli.agents import find_store
from debug_agent.agent.cli.options import AsJson, StoreUrl
from debug_agent.agent.cli.output import complain, print_json, print_table, say

if TYPE_CHECKING:
    from debug_agent.agent.analysis.diff import Comparison, Difference

PROGRESS_SECONDS = 5.0
MOST_SITES_LISTED = 40


def _number(text: str) -> Any:
    return typer.Option(min=0, max=2**62, metavar="N", help=text)


def _several(name: str, metavar: str, text: str) -> Any:
    return typer.Option(name, metavar=metavar, help=f"{text} Can be repeated.")


def diff(
    run_a: Annotated[str, typer.Argument(metavar="RUN_A", help="The reference.")],
    run_b: Annotated[str | None, typer.Argument(metavar="[RUN_B]", help="Default: RUN_A.")] = None,
    store: StoreUrl = None,
    store_b: Annotated[
        str | None, typer.Option(metavar="URL", help="RUN_B's store, if it is another.")
    ] = None,
    match: Annotated[list[str] | None, _several("--match", "GLOB", "Only these sites.")] = None,
    exclude: Annotated[list[str] | None, _several("--exclude", "GLOB", "Not these sites.")] = None,
    tensor: Annotated[list[str] | None, _several("--tensor", "KIND", "Such as output.")] = None,
    steps: Annotated[str | None, typer.Option(metavar="RANGES", help='Such as "100-200".')] = None,
    ranks: Annotated[str | None, typer.Option(metavar="RANGES", help='Such as "0,2-3".')] = None,
    step_a: Annotated[int | None, _number("Compare this step of RUN_A...")] = None,
    step_b: Annotated[int | None, _number("...with this step of RUN_B.")] = None,
    rank_a: Annotated[int | None, _number("Compare this rank of RUN_A...")] = None,
    rank_b: Annotated[int | None, _number("...with this rank of RUN_B.")] = None,
    attempt_a: Annotated[int | None, _number("RUN_A's attempt. Default: each step's last.")] = None,
    attempt_b: Annotated[int | None, _number("RUN_B's attempt.")] = None,
    renamings: Annotated[
        list[str] | None, _several("--map", "FROM=TO", "RUN_A's names to RUN_B's: 'h.*=block_*'.")
    ] = None,
    rtol: Annotated[float | None, typer.Option(help="Default: by dtype.")] = None,
    atol: Annotated[float | None, typer.Option(help="Default: by dtype.")] = None,
    any_layout: Annotated[
        bool, typer.Option("--any-layout", help="Compare NCHW with NHWC, say, by statistics.")
    ] = False,
    context: Annotated[int, _number("Rows to show before and after the difference.")] = 5,
    as_json: AsJson = False,
) -> None:
    """Name the first site where two runs, ranks or steps differ. Exits with 1 if there is one."""
    from debug_agent.agent.analysis import diff as analysis

    tolerances = analysis.Tolerances(rtol, atol)
    ours = find_store(store, run_a)
    theirs = ours if store_b is None else find_store(store_b)
    a = analysis.Side(ours, ours.find_run(run_a), rank_a, step_a, attempt_a)
    b = analysis.Side(theirs, theirs.find_run(run_b or run_a), rank_b, step_b, attempt_b)
    result = analysis.diff(
        a,
        b,
        analysis.Selection(match or (), exclude or (), tensor or (), steps, ranks),
        tolerances,
        renamings=renamings or (),
        any_layout=any_layout,
        context=context,
        progress=_now_and_then(),
    )
    if as_json:
        print_json(_as_json(result))
        for line in (_count(result), *result.notes):
            complain(line)
    else:
        _print(result, str(a), str(b))
    raise typer.Exit(0 if result.first is None else 1)


def _now_and_then() -> Callable[[str], None]:
    last = time.monotonic()

    def report(text: str) -> None:
        nonlocal last
        if time.monotonic() - last > PROGRESS_SECONDS:
            last = time.monotonic()
            complain(text)

    return report


def _as_json(result: "Difference") -> dict[str, object]:
    def flat(c: "Comparison") -> dict[str, object]:
        return asdict(c.a) | asdict(c.verdict) | {"rtol": c.rtol, "atol": c.atol, "b": asdict(c.b)}

    first = result.first and flat(result.first) | {"around": list(map(flat, result.around))}
    lone = {"only_a": result.only_a, "only_b": result.only_b}
    return {"first": first} | {key: sites for key, sites in lone.items() if sites}


def _count(result: "Difference") -> str:
    bases = ", ".join(f"{count} by {basis}" for basis, count in result.compared.items())
    return f"tensors compared{' up to there' if result.first else ''}: {bases}"


def _print(result: "Difference", name_a: str, name_b: str) -> None:
    if (first := result.first) is None:
        say(f"no difference between {name_a} and {name_b}")
    else:
        say(f"first difference: {first.a}, step {first.a.step}, rank {first.a.rank}")
        for name, place in ((name_a, first.a), (name_b, first.b)):
            kind = f" ({place.type})" if place.type else ""
            source = f" at {place.source}" if place.source else ""
            say(f"  {name}: {place}{kind}, {place.dtype}{place.shape}{source}")
        say(f"  by {first.verdict.basis}, with rtol {first.rtol:g} and atol {first.atol:g}")
        say(f"  {first.verdict.detail}\n")
        columns = ("", "site", "basis", "abs error", "rel error", "cosine", "differs in")
        print_table(columns, (_row(other, other is first) for other in result.around))
        say()
    say(_count(result))
    for name, sites in ((name_a, result.only_a), (name_b, result.only_b)):
        if sites:
            rest = len(sites) - MOST_SITES_LISTED
            more = f" and {rest} more, which --json lists" if rest > 0 else ""
            say(f"sites that only {name} has: {', '.join(sites[:MOST_SITES_LISTED])}{more}")
    for note in result.notes:
        say(note)


def _row(comparison: "Comparison", is_first: bool) -> tuple[object, ...]:
    verdict = comparison.verdict
    errors = (None if e is None else f"{e:.2e}" for e in (verdict.abs_error, verdict.rel_error))
    cosine = None if verdict.cosine is None else f"{verdict.cosine:.9f}"
    return ">" if is_first else "", comparison.a, verdict.basis, *errors, cosine, verdict.cause
