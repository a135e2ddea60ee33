"""As far as the files in deploy/ can be tested with no container engine, cluster or scheduler."""

import json
import os
import re
import shlex
import sys
from pathlib import Path

import pytest
import typer
import yaml

from debug_agent.agent.cli import app
from debug_agent.agent.config import loader
from debug_agent.agent.daemon.server import NODE_VARIABLE
from debug_agent.protos import credentials
from debug_agent.protos.address import ADDRESS_VARIABLE
from debug_agent.protos.runs import RUN_VARIABLE
from tests.harness import ROOT, free_port

DEPLOY = ROOT / "deploy"
VARIABLES = {ADDRESS_VARIABLE, RUN_VARIABLE, NODE_VARIABLE} | {
    value for name, value in vars(credentials).items() if name.endswith("_VARIABLE")
}


def config_of(arguments):
    """Parses a command line as the agent would."""
    command = typer.main.get_command(app).commands[arguments[0]]
    return str(command.make_context(arguments[0], arguments[1:]).params["config"])


def test_each_file_says_how_far_it_was_tested():
    files = [p for p in DEPLOY.rglob("*") if p.is_file() and p.suffix != ".dockerignore"]
    assert len(files) >= 6
    assert [path.name for path in files if "# Tested: " not in path.read_text()] == []


def test_the_command_lines_of_the_image_and_the_unit():
    image = re.search(r"^CMD (.*)", (DEPLOY / "Dockerfile").read_text(), re.MULTILINE)
    unit = re.search(r"^ExecStart=(.*)", (DEPLOY / "debug-agent.service").read_text(), re.MULTILINE)
    assert config_of(json.loads(image[1])) == "/etc/debug-agent/probes.toml"
    assert config_of(shlex.split(unit[1])[1:]).endswith("/probes.toml")


@pytest.mark.parametrize("name", ["daemonset.yaml", "sidecar.yaml"])
def test_a_manifest_mounts_every_path_that_it_names(name):
    text = yaml.safe_load((DEPLOY / "kubernetes/config.yaml").read_text())["data"]["probes.toml"]
    config = loader.parse(Path("probes.toml"), text).config
    agents = 0
    for document in yaml.safe_load_all((DEPLOY / "kubernetes" / name).read_text()):
        pod = document["spec"]["template"]["spec"]
        for container in pod.get("initContainers", []) + pod["containers"]:
            mounts = {m["mountPath"]: m["name"] for m in container.get("volumeMounts", [])}
            assert set(mounts.values()) <= {volume["name"] for volume in pod["volumes"]}
            env = {entry["name"]: entry.get("value", "") for entry in container.get("env", [])}
            assert {name for name in env if name.startswith("DEBUG_AGENT")} <= VARIABLES
            needed = {str(Path(value).parent) for value in env.values() if value.startswith("/")}
            if container["name"] == "debug-agent":
                agents += 1
                needed |= {str(Path(config_of(container["args"])).parent), config.store.spool}
                ports = {str(port["containerPort"]) for port in container["ports"]}
                assert config.metrics.listen.rpartition(":")[2] in ports
            assert needed <= mounts.keys()
    assert agents == 1


def test_the_slurm_script_on_one_node(agent):
    (stand_ins := agent.directory / "bin").mkdir()
    for name, body in {"srun": 'exec "$@"', "scontrol": "echo 127.0.0.1; echo other"}.items():
        (stand_ins / name).write_text(f"#!/bin/sh\n{body}\n")
        (stand_ins / name).chmod(0o755)
    path = os.pathsep.join([str(stand_ins), str(Path(sys.executable).parent), os.environ["PATH"]])
    env = {"PATH": path, "RANKS_PER_NODE": 1, "MASTER_PORT": free_port()}
    env |= {"SLURM_JOB_ID": 7, "SLURM_JOB_NUM_NODES": 1, "SLURM_JOB_NODELIST": "nodes"}
    env["PET_LOCAL_ADDR"] = "127.0.0.1"
    source = "import sys\nfrom debug_agent import adapters\n"
    script = agent.script(source + "adapters.attach()\nadapters.note(given=sys.argv[1])")
    agent.execute(["bash", DEPLOY / "slurm.sbatch", agent.config, script, "two words"], env=env)
    assert agent.values("SELECT run, text FROM notes") == [("slurm-7", "two words")]


def test_the_slurm_script_asks_for_a_cpu_for_each_rank_and_the_agent():
    script = (DEPLOY / "slurm.sbatch").read_text()
    before_commands = re.split(r"^[^#\n]", script, flags=re.MULTILINE)[0]  # sbatch stops there
    asked = dict(re.findall(r"^#SBATCH --([\w-]+)=(\d+)", before_commands, re.MULTILINE))
    assert int(asked.get("cpus-per-task", 1)) > int(asked["gpus-per-node"])


def test_the_daemonset_may_run_on_nodes_with_accelerators():
    daemonset = next(yaml.safe_load_all((DEPLOY / "kubernetes/daemonset.yaml").read_text()))
    tolerated = {entry["key"] for entry in daemonset["spec"]["template"]["spec"]["tolerations"]}
    assert {"nvidia.com/gpu", "google.com/tpu"} <= tolerated
