"""Finds the running agent, and through it the store."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from debug_agent.agent.errors import AgentError
from debug_agent.agent.store.location import resolve
from debug_agent.protos.address import ADDRESS_VARIABLE, Address, socket_directory

if TYPE_CHECKING:
    from debug_agent.agent.store.reader import Store
    from debug_agent.protos import wire_pb2 as wire

ANSWER_SECONDS = 5.0
STORE_SECONDS = 30.0
LOCAL_CONFIG = Path("probes.toml")


def ask(address: Address, *, commit: bool = False, stop: bool = False) -> "wire.Status | None":
    """The status of the agent at `address`, after a commit or stop if asked. None if no agent
    listens there."""
    if address.socket is not None and not address.socket.exists():
        return None
    import grpc

    from debug_agent.protos import wire_pb2 as wire
    from debug_agent.protos.wire_pb2_grpc import AgentStub

    with address.channel() as channel:
        agent, token = AgentStub(channel), address.metadata()
        try:
            status: wire.Status = agent.GetStatus(wire.StatusRequest(), ANSWER_SECONDS, token)
            if stop:
                status = agent.Stop(wire.StopRequest(), STORE_SECONDS, token)
            elif commit:
                status = agent.GetStatus(wire.StatusRequest(commit=True), STORE_SECONDS, token)
        except grpc.RpcError as error:
            if refusal := address.refusal(error):
                raise AgentError(refusal) from None
            if error.code() is grpc.StatusCode.UNAVAILABLE:
                return None
            raise AgentError(
                f"the agent at {address.text} does not answer ({error.code().name}); "
                "it may be suspended, or be another program"
            ) from None
    return status


def absent(remedy: str = "start one with `debug-agent start --config FILE`") -> AgentError:
    """The error to raise when no agent is running."""
    return AgentError(f"no agent is running at {Address.from_environment().text}; {remedy}")


def find_agent(run: str | None = None) -> "wire.Status | None":
    """The agent that has `run`; else the agent at the configured address; else the private agent of
    `debug-agent run`, if there is exactly one."""
    own = ask(Address.from_environment())
    if own is not None and (run is None or has_run(own, run)):
        return own
    private = list(_private_agents())
    if run is not None:
        return next((status for status in private if has_run(status, run)), own)
    if len(private) > 1:
        names = ", ".join(sorted(status.run for status in private))
        raise AgentError(f"several runs have an agent of their own; choose with --run: {names}")
    return private[0] if private else None


def find_agent_to_edit(run: str | None) -> "wire.Status | None":
    """Like `find_agent`, but never falls back to another agent if the user has set an address."""
    if run is None and os.environ.get(ADDRESS_VARIABLE):
        return ask(Address.from_environment())
    return find_agent(run)


def has_run(status: "wire.Status", run: str) -> bool:
    return status.run == run or any(p.report.identity.run == run for p in status.processes)


def find_store(url: str | None, run: str | None = None, *, by_config: bool = True) -> "Store":
    """Opens the store, with all that its agent on this node has received so far.

    With no agent, that is the store of ./probes.toml, if `by_config` and no address is set.
    """
    from debug_agent.agent.store.reader import open_store

    if url is None:
        if (agent := find_agent(run)) is not None:
            url = agent.store
        elif by_config and not os.environ.get(ADDRESS_VARIABLE) and LOCAL_CONFIG.exists():
            from debug_agent.agent.config.loader import load

            url = load(LOCAL_CONFIG).store_url
        else:
            raise absent("name the store with --store")
    refresh(url)
    return open_store(url)


def find_nodes(url: str | None, run: str | None) -> tuple[str, list["wire.Status"]]:
    """The store's URL, and the latest status of each agent that writes to it."""
    from debug_agent.agent.store import layout, roster
    from debug_agent.agent.store.files import Files

    own = None
    if url is None:
        if (own := find_agent(run)) is None:
            raise absent("name the store with --store")
        url = own.store
    files = Files(resolve(url, Path.cwd()))
    with files.reading():
        layout.require(files)
        nodes = {node.node: node for node in roster.read_roster(files).values()}
    if own is not None:
        nodes[own.node] = own
    return files.url, list(nodes.values())


def refresh(url: str) -> None:
    """Asks the agents that write to a store to commit. A store can be read without them."""
    for address in local_addresses(own_too=True):
        try:
            if (status := ask(address)) and status.store == resolve(url, Path.cwd()):
                ask(address, commit=True)
        except AgentError:
            continue


def local_addresses(*, own_too: bool) -> list[Address]:
    """The sockets of private agents on this node; with `own_too`, the configured address first."""
    private = [Address.parse(f"unix:{path}") for path in socket_directory().glob("run-*.sock")]
    return [Address.from_environment(), *private] if own_too else private


def _private_agents() -> Iterator["wire.Status"]:
    for address in local_addresses(own_too=False):
        try:
            if (status := ask(address)) is not None:
                yield status
        except AgentError:
            continue
