"""Finds the ranks behind a pid, and checks that attaching to them is allowed and possible."""

import os
import re
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from debug_agent.agent.attach import inside
from debug_agent.agent.errors import AgentError
from debug_agent.protos.processes import birth, proc_stat
from debug_agent.protos.runs import RANK_VARIABLES

OLDEST_PYTHON = (3, 11)
ANSWER_SECONDS = 30.0
RESTART = "start the job again under `debug-agent run`"

_EXECUTABLE = re.compile(r"python[\d.]*[dt]*")
_LIBRARY = re.compile(r"/libpython(\d)\.(\d+)[^/\n]*\.so")
_FRAMEWORK = re.compile(r"/libtorch_python|/jaxlib/|/tvm(_ffi)?/")
_PROCESS_GROUP_THREADS = ("pt_gloo", "pt_nccl", "gloo_tcp")
_RANK_VARIABLES = (*RANK_VARIABLES, "LOCAL_RANK", "PJRT_LOCAL_PROCESS_RANK")


@dataclass(frozen=True)
class Target:
    pid: int
    birth: str
    rank: int
    """From its environment variables, or else its position among the launcher's children."""
    version: tuple[int, ...]
    is_embedded: bool
    """Whether the interpreter is a library in some other program."""

    @property
    def is_alive(self) -> bool:
        stat = proc_stat(self.pid)
        return birth(stat) == self.birth and stat[0] not in "ZX"


def find_targets(pid: int) -> list[Target]:
    """The process, or its ranks if it is a launcher. Raises before any of them is touched."""
    _check_access(pid)
    children = _children_by_parent()
    ranks = _ranks_below(pid, children, _rank_variables(pid))
    if not ranks and not _has_framework(pid):  # a shell script, or `uv run`
        ranks = _programs_below(pid, children)
        if len(ranks) > 1:
            raise _several_jobs(pid, ranks)
    if not ranks and not _is_python(pid):
        raise AgentError(
            f"process {pid} is not Python, but {_executable(pid).name}; "
            "give the pid of the job or its launcher"
        )
    if not ranks or _has_process_group(pid):  # Lightning's rank 0 starts the others
        ranks.insert(0, pid)
    targets = [_target(rank, place) for place, rank in enumerate(ranks)]
    if len({target.rank for target in targets}) < len(targets):
        raise _several_jobs(pid, ranks)
    return targets


def _several_jobs(pid: int, found: list[int]) -> AgentError:
    listed = ", ".join(map(str, found))
    return AgentError(f"process {pid} has started several jobs ({listed}); give the pid of one")


def run_its_python(pid: int, code: str, *arguments: str) -> "subprocess.CompletedProcess[str]":
    """Runs `code` in a new process of the target's interpreter, without its site packages."""
    needed = ("LD_LIBRARY_PATH", "PYTHONHOME")
    try:
        return subprocess.run(
            [str(_executable(pid)), "-S", "-c", code, *arguments],
            executable=f"/proc/{pid}/exe",
            env={name: x for name, x in inside.environment_of(pid).items() if name in needed},
            cwd="/",
            input="",
            capture_output=True,
            errors="replace",
            timeout=ANSWER_SECONDS,
            start_new_session=True,
        )
    except subprocess.TimeoutExpired:
        raise AgentError(f"the Python of process {pid} does not start; try again") from None


def _target(pid: int, place: int) -> Target:
    _check_access(pid)
    born = birth(proc_stat(pid))
    is_embedded = not _EXECUTABLE.fullmatch(_executable(pid).name)
    if library := _LIBRARY.search(_read(pid, "maps")):
        version = tuple(map(int, library.groups()))
    else:
        code = "import sys; sys.stdout.write('%d %d' % sys.version_info[:2])"
        version = tuple(map(int, re.findall(r"\d+", run_its_python(pid, code).stdout)))
    if version < OLDEST_PYTHON:
        found = ".".join(map(str, version)) or "of an unknown version"
        raise AgentError(f"process {pid} runs Python {found}; debug-agent needs 3.11 or later")
    numbers = [int(text) for text in _rank_variables(pid) if text.isdecimal() and len(text) < 10]
    # The ranks that a program spawns itself all have the variables of that program.
    is_inherited = _rank_variables(pid) == _rank_variables(int(proc_stat(pid)[1]))
    rank = numbers[0] if numbers and not (is_inherited and place) else place
    return Target(pid, born, rank, version, is_embedded)


def _check_access(pid: int) -> None:
    if not (stat := proc_stat(pid)) or stat[0] in "ZX":
        raise AgentError(f"there is no process {pid}; `pgrep -af python` lists the candidates")
    status = dict(line.partition(":\t")[::2] for line in _read(pid, "status").splitlines())
    if pid == os.getpid() or int(status["Tgid"]) != pid:
        raise AgentError(f"{pid} is a thread, or this command; give the pid of the job")
    if (owner := int(status["Uid"].split()[0])) != os.getuid():
        raise AgentError(f"process {pid} belongs to user {owner}; run this command as that user")
    if tracer := int(status["TracerPid"]):
        raise AgentError(f"process {tracer} is already debugging process {pid}; end that first")
    if stat[0] == "T":
        raise AgentError(f"process {pid} is suspended; resume it with `kill -CONT {pid}`")
    try:
        Path(f"/proc/{pid}/mem").open("rb").close()  # the kernel allows this if it allows ptrace
    except PermissionError:
        raise AgentError(f"ptrace of process {pid} is forbidden; {_ptrace_remedy()}") from None
    with suppress(OSError):
        if Path(f"/proc/{pid}/root{inside.__file__}").samefile(inside.__file__):
            return
    raise AgentError(f"process {pid} sees other files than we do; run this inside its container")


def _ptrace_remedy() -> str:
    with suppress(OSError):
        if (scope := Path("/proc/sys/kernel/yama/ptrace_scope").read_text().strip()) in ("1", "2"):
            return (
                f"kernel.yama.ptrace_scope is {scope}, so have an administrator run "
                f"`sysctl kernel.yama.ptrace_scope=0`, or {RESTART}"
            )
    return f"a container needs `--cap-add SYS_PTRACE`; otherwise {RESTART}"


def _ranks_below(pid: int, children: dict[int, list[int]], inherited: list[str]) -> list[int]:
    """The search stops at a rank, whose own children load data or compile."""
    found = []
    for child in children.get(pid, ()):
        if not _is_python(child):
            found += _ranks_below(child, children, inherited)
        elif _has_process_group(child):
            found.append(child)
        else:  # a launcher can have a rank too, as torchrun has under Slurm
            own = _rank_variables(child)
            found += _ranks_below(child, children, own) or [child] * (own not in (inherited, []))
    return found


def _programs_below(pid: int, children: dict[int, list[int]]) -> list[int]:
    return [
        found
        for child in children.get(pid, ())
        for found in ([child] if _has_framework(child) else _programs_below(child, children))
    ]


def _children_by_parent() -> dict[int, list[int]]:
    children: dict[int, list[int]] = {}
    for pid in sorted(int(path.name) for path in Path("/proc").glob("[0-9]*")):
        if (stat := proc_stat(pid)) and pid != os.getpid():
            children.setdefault(int(stat[1]), []).append(pid)
    return children


def _rank_variables(pid: int) -> list[str]:
    with suppress(OSError):
        environment = inside.environment_of(pid)
        return [environment[name] for name in _RANK_VARIABLES if name in environment]
    return []


def _has_process_group(pid: int) -> bool:
    """Judged by the names of its threads, which a forked data loader does not inherit."""
    with suppress(OSError):
        names = (_read(pid, f"task/{t.name}/comm") for t in Path(f"/proc/{pid}/task").iterdir())
        return any(name.startswith(_PROCESS_GROUP_THREADS) for name in names)
    return False


def _has_framework(pid: int) -> bool:
    return _FRAMEWORK.search(_read(pid, "maps")) is not None


def _is_python(pid: int) -> bool:
    return bool(_EXECUTABLE.fullmatch(_executable(pid).name) or _LIBRARY.search(_read(pid, "maps")))


def _executable(pid: int) -> Path:
    with suppress(OSError):
        return Path(str(Path(f"/proc/{pid}/exe").readlink()).removesuffix(" (deleted)"))
    return Path("unknown")


def _read(pid: int, name: str) -> str:
    """Empty if the process or thread has just ended."""
    with suppress(OSError):
        return os.fsdecode(Path(f"/proc/{pid}/{name}").read_bytes())
    return ""
