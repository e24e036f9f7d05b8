"""Runs a user's script and the `fusetape` command as processes."""

import ast
import json
import os
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from absl.testing import flagsaver
from scipy import special, stats

SCRIPT_PATH = Path(__file__).parents[2] / "examples/mixture_density.py"
TRAIN_ARGUMENTS = ("--components=3", "--epochs=150", "--batch_size=8")
# Runs a script until its first checkpoint. A signal from outside could arrive after so short a run has ended.
KILLED_LAUNCHER = """
import runpy, signal, sys
from fusetape.loops.checkpoints import manager

def save_and_kill(*arguments, save=manager.CheckpointManager.save):
    save(*arguments)
    signal.raise_signal(signal.SIGKILL)

manager._MIN_INTERVAL_SECONDS = 0
manager.CheckpointManager.save = save_and_kill
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def run_script(*arguments):
    process = subprocess.run([sys.executable, SCRIPT_PATH, *arguments], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-3000:]
    return process


@pytest.fixture(autouse=True)
def _working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FUSETAPE_CACHE_DIR", str(tmp_path / "cache"))


@pytest.mark.fast
def test_script_has_at_most_ten_lines_beyond_model_step_and_data():
    source = SCRIPT_PATH.read_text("utf-8")
    tree = ast.parse(source)
    lines = dict(enumerate(source.splitlines(), 1))
    for node in ast.walk(tree):
        is_core = getattr(node, "name", None) in ("MixtureDensity", "train_step", "generate_data")
        if is_core or node is tree.body[0] or isinstance(node, ast.Import):  # keras, NumPy and TensorFlow
            for line_number in range(node.lineno, node.end_lineno + 1):
                del lines[line_number]
    assert len([line for line in lines.values() if line]) <= 10


def test_script_resumes_after_sigkill_evaluates_and_exports():
    command = [sys.executable, "-c", KILLED_LAUNCHER, SCRIPT_PATH, *TRAIN_ARGUMENTS]
    assert subprocess.run(command, capture_output=True).returncode == -signal.SIGKILL
    assert not Path("run/metrics.json").exists()
    if sys.platform == "linux":
        assert any(path.is_file() for path in Path("cache").rglob("*"))

    assert "resumes" in run_script("train", *TRAIN_ARGUMENTS).stderr
    run_script(*TRAIN_ARGUMENTS, "--out=uninterrupted")
    metrics = json.loads(Path("run/metrics.json").read_text())
    assert metrics == json.loads(Path("uninterrupted/metrics.json").read_text())
    assert metrics["test"]["loss"] < 0

    assert run_script("evaluate").stdout == f"loss {metrics['test']['loss']:.5g}\n"
    run_script("export", "--out=served")
    with flagsaver.flagsaver():
        x, y = runpy.run_path(str(SCRIPT_PATH))["generate_data"](seed=1)
    logits, means, log_scales = np.array(tf.saved_model.load("served")(x))
    assert means.shape == (2048, 3)
    densities = special.softmax(logits, axis=1) * stats.norm.pdf(y, means, np.exp(log_scales))
    assert -np.log(densities.sum(axis=1)).mean() == pytest.approx(metrics["test"]["loss"], abs=1e-4)


@pytest.mark.parametrize("buffering", ["", "1"])
@pytest.mark.parametrize("arguments", [["train", "--help"], ["train"]], ids=" ".join)
def test_closed_pipe_is_a_quiet_exit(arguments, buffering):
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    process = subprocess.run(
        [
            sys.executable,
            "-c",
            "from fusetape.scripts.main import main; main()",
            *arguments,
            "--nocompile_cache",
        ],
        stdout=write_descriptor,
        stderr=subprocess.PIPE,
        env=os.environ | {"PYTHONUNBUFFERED": buffering},
    )
    os.close(write_descriptor)
    assert (process.returncode, process.stderr) == (141, b"")
