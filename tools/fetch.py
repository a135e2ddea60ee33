"""Fetches what pip cannot install, into build/, with no need to be root.

python tools/fetch.py programs       those of the tests' programs that are not on PATH
python tools/fetch.py python 3.11    an interpreter, as build/python-3.11/bin/python
"""

import asyncio
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import rattler

BUILD = Path(__file__).resolve().parents[1] / "build"
PROGRAMS = BUILD / "programs"
"""The tests add this directory to PATH."""
CONDA_PACKAGES = {"weed": "seaweedfs", "gdb": "gdb"}
BROWSERS = ("chromium", "chromium-browser", "google-chrome")


def from_conda_forge(name: str, *specs: str) -> Path:
    """Returns the directory that holds the packages' programs."""

    async def install() -> None:
        machine = rattler.VirtualPackage.detect()
        packages = await rattler.solve(["conda-forge"], specs, virtual_packages=machine)
        await rattler.install(packages, BUILD / name, show_progress=False)

    asyncio.run(install())
    return BUILD / name / "bin"


def from_debian(root: Path, *packages: str) -> bool:
    """Unpacks the packages and whatever they miss on this machine. False if apt has none."""
    if not shutil.which("apt-get"):
        return False
    with tempfile.TemporaryDirectory() as directory:
        for name in ("lists", "archives"):
            Path(directory, name, "partial").mkdir(parents=True)
        settings = [f"Dir::State::Lists={directory}/lists", f"Dir::Cache={directory}"]
        settings += ["Debug::NoLocking=1", "APT::Sandbox::User=root"]
        apt = ["apt-get", "-qq", *(f"--option={setting}" for setting in settings)]
        subprocess.run([*apt, "update"], check=True)
        download = ["install", "--download-only", "--reinstall", "--no-install-recommends"]
        if subprocess.run([*apt, *download, *packages]).returncode:
            return False
        for archive in Path(directory, "archives").glob("*.deb"):
            subprocess.run(["dpkg-deb", "--extract", archive, root], check=True)
    return True


def fetch_chromium() -> None:
    """conda-forge has none. Where Debian's is not to be had, the tests use Playwright's own."""
    root = BUILD / "chromium"
    if not from_debian(root, "chromium", "chromium-common", "fonts-dejavu-core"):
        subprocess.run([BUILD.parent / ".venv/bin/playwright", "install", "chromium"], check=True)
        return
    libraries = f"{root}/%s/{sysconfig.get_config_var('MULTIARCH')}"
    search = [libraries % "lib", libraries % "usr/lib", libraries % "usr/lib" + "/pulseaudio"]
    (fonts := root / "fonts.conf").write_text(
        '<fontconfig><dir prefix="relative">usr/share/fonts</dir>'
        '<cachedir prefix="xdg">fontconfig</cachedir></fontconfig>'
    )
    settings = [f"LD_LIBRARY_PATH={':'.join(search)}", f"FONTCONFIG_FILE={fonts}"]
    command = shlex.join(["env", *settings, f"{root}/usr/lib/chromium/chromium"])
    (PROGRAMS / "chromium").write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    (PROGRAMS / "chromium").chmod(0o755)


def fetch_programs() -> None:
    PROGRAMS.mkdir(parents=True, exist_ok=True)

    def is_there(name: str) -> bool:
        return bool(shutil.which(name) or shutil.which(name, path=PROGRAMS))

    for name, package in CONDA_PACKAGES.items():
        if not is_there(name):
            (PROGRAMS / name).symlink_to(from_conda_forge(package, package) / name)
    if not any(map(is_there, BROWSERS)):
        fetch_chromium()


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["programs"]:
            fetch_programs()
        case ["python", version]:
            from_conda_forge(f"python-{version}", f"python={version}", "pip")
        case _:
            sys.exit(__doc__)
