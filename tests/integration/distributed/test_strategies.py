"""Starts the processes of the files named `*_cases.py`, and of `kill_job.py`."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

DIRECTORY = Path(__file__).parent
WORKER_ADDRESSES = ["127.0.0.1:23001", "127.0.0.1:23002"]
TIMEOUT_SECONDS = 900
# Each random step takes about ten seconds on three replicas. Running its file directly covers all of them.
LOGICAL_CPU_SELECTION = "not random_step or errors[9] or errors[10] or errors[11]"
WORKER_SELECTION = "not (random_step or keras_fit or trainer or without_xla or dataset or profile)"

pytestmark = pytest.mark.timeout(TIMEOUT_SECONDS + 30)


def format_pytest_command(directory, names, *options):
    paths = [str(DIRECTORY / f"{name}_cases.py") for name in names]
    command = ["timeout", "-sKILL", str(TIMEOUT_SECONDS), "env", "FUSETAPE_TEST_STRATEGY=1"]
    command += [
        f"FUSETAPE_TEST_SHARED_DIRECTORY={directory}",
        sys.executable,
        "-m",
        "pytest",
        "-xq",
        "-m",
        "",
    ]
    return shlex.join([*command, "-p", "no:cacheprovider", *paths, *options])


def run_without_network(script, directory):
    """Returns the output of a shell script. TensorFlow's server listens on every interface that there is."""
    has_tools = shutil.which("ip") and shutil.which("unshare")
    is_possible = has_tools and subprocess.run(["unshare", "-rn", "true"]).returncode == 0
    if not (is_possible or os.environ.get("CI")):
        pytest.skip("needs unshare, ip and permission to create a network namespace")
    command = ["unshare", "-rn", "sh", "-c", f"ip link set lo up || exit 1; {script}"]
    process = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-3000:]
    return process.stdout


def test_cases_on_two_and_three_logical_cpus(tmp_path):
    command = format_pytest_command(tmp_path, ["model", "interface"], "-k", LOGICAL_CPU_SELECTION)
    process = subprocess.run(command, shell=True, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout[-6000:]


def test_cases_on_two_workers(tmp_path):
    script = ""
    for index in range(len(WORKER_ADDRESSES)):
        config = {"cluster": {"worker": WORKER_ADDRESSES}, "task": {"type": "worker", "index": index}}
        options = ["-k", WORKER_SELECTION, f"--basetemp={tmp_path / str(index)}"]
        command = format_pytest_command(tmp_path, ["worker", "model", "interface"], *options)
        script += (
            f"(TF_CONFIG={shlex.quote(json.dumps(config))} {command} >{index}.log 2>&1 && echo passed) & "
        )
    output = run_without_network(f"{script} wait", tmp_path)
    logs = [path.read_text()[-4000:] for path in sorted(tmp_path.glob("*.log"))]
    assert output.split() == ["passed"] * len(WORKER_ADDRESSES), "\n".join(logs)


def test_runs_with_a_killed_worker_resume_to_the_same_weights(tmp_path):
    run_count = 3
    command = [
        "timeout",
        "-sKILL",
        TIMEOUT_SECONDS,
        sys.executable,
        DIRECTORY / "kill_job.py",
        tmp_path,
        run_count,
    ]
    output = run_without_network(shlex.join(map(str, command)), tmp_path)
    results = list(map(json.loads, output.splitlines()))
    assert len(results) == run_count
    assert {result["killed_index"] for result in results} == {0, 1}
    for result in results:
        assert result["raised_connection_error"]
        assert result["first_resumed_epoch"] > 1
        assert result["has_same_weights"]
