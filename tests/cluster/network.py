"""Hosts made of namespaces, on a bridge that is in a namespace too.

No link or route leads out of them, so this machine's own network is neither changed nor reached.
"""

import ctypes
import os
import shutil
import socket
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.harness import Agent

REQUIRED_VARIABLE = "TESTS_REQUIRE_HOSTS"
BRIDGE_ADDRESS = "192.0.2.254"

# The first process of a host. When its input closes, the kernel ends all the host's processes.
_BOOT = """
    set -e
    hostname "$0"
    for file in "$1"/*; do
        target="/etc/${file##*/}"
        if [ -e "$target" ]; then mount --bind "$file" "$target"; fi
    done
    echo up
    exec cat
"""
_UNSHARE = ["unshare", "--uts", "--mount", "--pid", "--fork", "--mount-proc"]


def require_namespaces():
    """Leaves the test out where hosts cannot be made, unless they are required, as in CI."""
    if missing := [tool for tool in ("ip", "nft", "unshare", "nsenter") if not shutil.which(tool)]:
        reason = f"{', '.join(missing)} not found; install iproute2, nftables and util-linux"
    elif (tried := subprocess.run([*_UNSHARE, "--net", "true"], capture_output=True)).returncode:
        reason = f"{tried.stderr.decode().strip()}; run these tests as root"
    else:
        return
    leave = pytest.fail if os.environ.get(REQUIRED_VARIABLE) else pytest.skip
    leave(f"cannot make hosts out of namespaces: {reason}")


class Host(Agent):
    """Starts every process with the host's own name, network, process ids and TMPDIR."""

    def __init__(self, directory, name, ip, namespaces):
        super().__init__(directory)
        self.name, self.ip, self._namespaces = name, ip, namespaces

    def spawn(self, command, env=None, **popen):
        kinds = {"net": "net", "uts": "uts", "mount": "mnt", "pid": "pid_for_children"}
        enter = [f"--{kind}={self._namespaces}/{file}" for kind, file in kinds.items()]
        return super().spawn(["nsenter", *enter, f"--wd={self.directory}", *command], env, **popen)

    def signal(self, pid, number):
        """`pid` is as the host sees it."""
        self.execute(["sh", "-c", f"kill -{int(number)} {pid}"])


class Network(ExitStack):
    """Closing it removes all that it has made."""

    def build(self, directory, count):
        self._bridge = self._add_namespace()
        _ip(self._bridge, "link add name bridge0 up type bridge")
        _ip(self._bridge, f"address add {BRIDGE_ADDRESS}/24 dev bridge0")
        addresses = {f"host{number}": f"192.0.2.{number + 1}" for number in range(count)}
        (etc := directory / "etc").mkdir()
        known = {"localhost": "127.0.0.1"} | addresses
        (etc / "hosts").write_text("".join(f"{ip} {name}\n" for name, ip in known.items()))
        (etc / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
        (etc / "resolv.conf").write_text("")
        return [self._add_host(directory / name, name, ip, etc) for name, ip in addresses.items()]

    def listen(self):
        """A socket of this process, at `BRIDGE_ADDRESS`."""

        def inside():
            with Path("/run/netns", self._bridge).open() as namespace:
                if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
                    raise OSError(ctypes.get_errno(), "cannot enter the bridge's namespace")
            return socket.create_server((BRIDGE_ADDRESS, 0))

        with ThreadPoolExecutor(1) as thread:  # only that thread moves, and it ends here
            return thread.submit(inside).result()

    @contextmanager
    def cut(self, host):
        """Packets between `host` and `BRIDGE_ADDRESS` vanish. Other hosts still reach both."""
        rules = f"""
            table ip {host.name} {{
                chain arriving {{ type filter hook input priority 0; ip saddr {host.ip} drop; }}
                chain leaving {{ type filter hook output priority 0; ip daddr {host.ip} drop; }}
            }}
        """
        _run("ip", "netns", "exec", self._bridge, "nft", rules)
        try:
            yield
        finally:
            _run("ip", "netns", "exec", self._bridge, "nft", f"delete table ip {host.name}")

    def _add_namespace(self):
        _run("ip", "netns", "add", name := f"debug-agent-test-{uuid.uuid4().hex[:12]}")
        self.callback(_run, "ip", "netns", "delete", name)
        _ip(name, "link set dev lo up")
        return name

    def _add_host(self, directory, name, ip, etc):
        namespace = self._add_namespace()
        _ip(self._bridge, f"link add name {name} type veth peer name eth0 netns {namespace}")
        _ip(self._bridge, f"link set dev {name} master bridge0 up")
        _ip(namespace, f"address add {ip}/24 dev eth0")
        _ip(namespace, "link set dev eth0 up")
        command = ["ip", "netns", "exec", namespace, *_UNSHARE, "sh", "-c", _BOOT, name, etc]
        first = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        host = Host(directory, name, ip, f"/proc/{first.pid}/ns")
        self.enter_context(first)
        self.callback(host.close)
        assert first.stdout.readline() == b"up\n", f"{name} did not start"
        return host


def _ip(namespace, command):
    _run("ip", "-netns", namespace, *command.split())


def _run(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, f"{' '.join(command)}: {done.stderr}"
