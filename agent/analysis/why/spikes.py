"""Says what changed just before a loss spike."""

from collections.abc import Iterator

from debug_agent.agent.analysis.why.run import Row, RunReader

STEPS_BEFORE = 5
STEPS_AFTER_RESET = 10
LEAST_RATE_CHANGE = 1.5
LEAST_GROWTH = 3

RATES = f"""
    SELECT key, step, number, lag(number) OVER (PARTITION BY key ORDER BY step, seq) AS before
    FROM notes WHERE attempt = $1 AND rank = $2 AND step BETWEEN $3 - {STEPS_BEFORE + 1} AND $3
        AND (key = 'lr' OR key LIKE 'lr.%')
    QUALIFY number > {LEAST_RATE_CHANGE} * before ORDER BY step LIMIT 1
"""

GROWTH = f"""
    WITH sizes AS (
        SELECT site, tensor, path, step, max(l2) AS size FROM stats
        WHERE attempt = $1 AND rank = $2 AND step BETWEEN $3 - {2 * STEPS_BEFORE} AND $3
            AND tensor IN ('grad', 'weight_grad') AND l2 > 0
        GROUP BY site, tensor, path, step
    ), compared AS (
        SELECT site, step, size / median(size) OVER (
            PARTITION BY site, tensor, path ORDER BY step
            ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS ratio
        FROM sizes
    )
    SELECT site, step, ratio FROM compared WHERE ratio IS NOT NULL
    ORDER BY ratio < {LEAST_GROWTH}, step, ratio DESC LIMIT 1
"""

# After a restart, the losses before are those of an earlier attempt.
RISE = f"""
    WITH losses AS (
        SELECT attempt, step, number FROM notes
        WHERE key = 'loss' AND attempt <= $1 AND rank = $2 AND isfinite(number)
    ), before AS (
        SELECT median(number) AS usual, max(number) AS most, count(*) AS known FROM losses
        WHERE step BETWEEN $3 - {2 * STEPS_AFTER_RESET} AND $3
    )
    SELECT step, number AS peak, usual FROM losses, before
    WHERE attempt = $1 AND step BETWEEN $3 + 1 AND $3 + {STEPS_AFTER_RESET} AND known >= 10
        AND peak - usual > {LEAST_GROWTH} * (most - usual) AND peak - usual > 0.05 * abs(usual)
    ORDER BY peak DESC LIMIT 1
"""


def with_changes(run: RunReader, fault: Row) -> Row:
    place = fault["attempt"], fault["rank"], fault["step"]
    sql = """
        SELECT id, step, site, tensor, path, file FROM dumps
        WHERE attempt = ? AND rank = ? AND step = ? AND rule = ? ORDER BY seq LIMIT 100
    """
    dumps = run.rows(sql, *place, fault["rule"])
    changes = list(_changes(run, place))
    if "dump" in fault and not dumps:
        changes.append(
            "The batch was not kept: that needs a PyTorch model, and inputs within hold_bytes."
        )
    return fault | {"changes": changes, "dumps": [d["id"] for d in dumps], "dump_files": dumps}


def rise_after(run: RunReader, reset: Row) -> Row | None:
    """The loss's `peak`, its `step` and the `usual` value before, if it rose after that event."""
    return next(iter(run.rows(RISE, reset["attempt"], reset["rank"], reset["step"])), None)


def follows(spike: Row, reset: Row) -> bool:
    """Whether this finding on a note came soon enough after the optimizer's reset to be its
    effect."""
    is_soon = 0 <= spike["step"] - reset["step"] <= STEPS_AFTER_RESET
    return bool(is_soon and spike["attempt"] == reset["attempt"] and spike.get("note"))


def _changes(run: RunReader, place: tuple[int, int, int]) -> Iterator[str]:
    rates = run.rows(RATES, *place)
    for rate in rates:
        yield (
            f"The learning rate ({rate['key']}) rose from {rate['before']:.3g} to "
            f"{rate['number']:.3g} at step {rate['step']}."
        )
    if not rates:
        yield f"No noted learning rate jumped in the {STEPS_BEFORE} steps before."
    for grown in run.rows(GROWTH, *place) or [{}]:
        if not grown:
            yield 'No gradients were watched; a rule with when = "nonfinite" keeps their sizes.'
        elif grown["ratio"] < LEAST_GROWTH:
            yield "No watched gradient grew."
        else:
            yield (
                f"The first gradient to grow was that of {grown['site']}, "
                f"{grown['ratio']:.3g} times at step {grown['step']}."
            )
