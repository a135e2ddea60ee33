"""python -m benchmarks [NAME...], where a name is that of a bench_NAME.py."""

import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent

# Keeps the allocator from handing memory back between steps, which is most of the noise.
QUIET_MALLOC = dict.fromkeys(["MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_"], str(4 << 30))


def main() -> int:
    known = sorted(path.stem.removeprefix("bench_") for path in HERE.glob("bench_*.py"))
    if unknown := set(sys.argv[1:]).difference(known):
        sys.exit(f"there is no benchmark {min(unknown)!r}; choose from {', '.join(known)}")
    failed = False
    for name in sys.argv[1:] or known:
        python = HERE.parent / ".venv-xla/bin/python" if "xla" in name else sys.executable
        command = [str(python), "-m", f"benchmarks.bench_{name}"]
        environment = os.environ | QUIET_MALLOC | {"PJRT_DEVICE": "CPU"}
        failed |= bool(subprocess.run(command, cwd=HERE.parent, env=environment).returncode)
    return failed


sys.exit(main())
