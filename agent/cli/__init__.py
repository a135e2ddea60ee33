"""The command line, a file for each command. A command parses, calls one function and prints;
it imports what is slow to load only when it runs."""

import os
import sys
from typing import Annotated

import typer

from debug_agent.agent.cli import (
    attach,
    bisect,
    check,
    diff,
    doctor,
    gc,
    graph,
    health,
    init,
    probe,
    query,
    report,
    run,
    runs,
    schema,
    show,
    sites,
    start,
    status,
    stop,
    tensorboard,
    trace,
    ui,
    verify,
    why,
)
from debug_agent.agent.cli.output import complain, say, set_up_logging
from debug_agent.agent.errors import AgentError
from debug_agent.protos.address import AddressError

app = typer.Typer(
    context_settings={"help_option_names": ["-h", "--help"]},
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(init.init)
app.command()(start.start)
app.command()(stop.stop)
app.command(context_settings={"allow_interspersed_args": False})(run.run)
app.command()(attach.attach)
app.command()(check.check)
app.command()(schema.schema)
app.add_typer(probe.probe, name="probe")
app.command()(status.status)
app.command()(runs.runs)
app.command()(sites.sites)
app.command()(show.show)
app.command()(query.query)
app.command()(why.why)
app.command()(health.health)
app.command()(diff.diff)
app.command()(bisect.bisect)
app.command()(graph.graph)
app.command()(trace.trace)
app.command()(ui.ui)
app.command()(report.report)
app.command()(tensorboard.tensorboard)
app.command()(verify.verify)
app.command()(gc.gc)
app.command()(doctor.doctor)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        say(f"debug-agent {version('ml-debug-agent')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    """Probe a running model by editing one TOML file.

    Exit codes: 0 if nothing was found, 1 for a finding, 2 for bad input or no agent.
    DEBUG_AGENT_ADDRESS (unix:PATH or HOST:PORT) names the agent, in place of your default socket.
    NO_COLOR=1 or TERM=dumb turns colours off.
    """


def main() -> None:
    set_up_logging()
    if "run" not in sys.argv[1:2]:  # `run` must pass the environment on unchanged
        os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    try:
        app(prog_name="debug-agent")
    except (AgentError, AddressError) as error:
        complain(str(error))
        sys.exit(2)
    except OSError as error:
        place = f"cannot use {error.filename}: " if error.filename else ""
        complain(f"{place}{error.strerror or error}")
        sys.exit(2)
    except UnicodeEncodeError as error:
        complain(f"{error.object[:200]!r} is not valid UTF-8; check the terminal's encoding")
        sys.exit(2)
