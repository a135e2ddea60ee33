"""The command line, a file for each command. A command parses, calls one function and prints;
it imports what is slow to load only when it runs."""

import os
import sys
from importlib import import_module
from importlib.util import find_spec

import typer

from debug_agent.agent.cli import check, query, run, show, sites, start, status, stop
from debug_agent.agent.cli.output import complain, set_up_logging
from debug_agent.agent.errors import AgentError
from debug_agent.protos.address import AddressError

app = typer.Typer(
    help="Probe a running model by editing one TOML file.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(start.start)
app.command()(stop.stop)
app.command(context_settings={"allow_interspersed_args": False})(run.run)
app.command()(check.check)
app.command()(status.status)
app.command()(sites.sites)
app.command()(show.show)
app.command()(query.query)
for _name in ("why", "diff", "bisect", "graph", "trace", "ui", "report", "gc"):
    if find_spec(f"{__name__}.{_name}"):
        app.command()(getattr(import_module(f"{__name__}.{_name}"), _name))


def main() -> None:
    set_up_logging()
    if "run" not in sys.argv[1:2]:  # whose command must get the environment as it is
        os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    try:
        app(prog_name="debug-agent")
    except (AgentError, AddressError) as error:
        complain(str(error))
        sys.exit(2)
