"""A custom step on workers that have one core each. Running this module starts a worker.

TensorFlow's server listens on every interface, so the workers run in a network namespace with only loopback.
"""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any, Literal

from harness import Job

RunMethod = Literal["fusetape", "strategy_run", "strategy_run_xla"]

_FIRST_PORT = 23001
_EXAMPLES_PER_CALL = 1024


def create_cluster_job(name: str, batch_size: int, run_method: RunMethod, worker_count: int) -> Job:
    """Starts the workers, which exit when this process does. A single worker uses no strategy."""
    command = _get_worker_command(json.dumps([name, batch_size, run_method, worker_count]), 0)
    script = f"ip link set lo up && exec {shlex.join(command)}"
    chief = _start_process(["unshare", "-rn", "sh", "-c", script])

    def run_training() -> None:
        _request_call(chief)
        _wait_for_call(chief)

    return run_training


def _get_worker_command(settings: str, worker_index: int) -> list[str]:
    return [sys.executable, "-m", "jobs.distributed", settings, str(worker_index)]


def _start_process(command: list[str]) -> Any:
    directory = Path(__file__).parents[1]
    return subprocess.Popen(command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=directory)


def _request_call(process: Any) -> None:
    process.stdin.write(b"\n")


def _wait_for_call(process: Any) -> None:
    if not process.stdout.readline():
        raise RuntimeError(f"A worker has exited with the status {process.wait()}.")


def _run_worker(settings: str, worker_index: int) -> None:
    """Trains once for each line on stdin, and answers with a line. The first worker starts the others."""
    name, batch_size, run_method, worker_count = json.loads(settings)
    other_indices = range(1, worker_count) if worker_index == 0 else []
    others = [_start_process(_get_worker_command(settings, index)) for index in other_indices]
    os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[worker_index]})
    addresses = [f"127.0.0.1:{_FIRST_PORT + index}" for index in range(worker_count)]
    config = {"cluster": {"worker": addresses}, "task": {"type": "worker", "index": worker_index}}
    os.environ["TF_CONFIG"] = json.dumps(config)
    run_training = _create_training(name, batch_size, run_method, worker_count)
    for _ in sys.stdin:
        for process in others:
            _request_call(process)
        run_training()
        for process in others:
            _wait_for_call(process)
        print(flush=True)
    os._exit(0)  # without waiting for the other workers


def _create_training(name: str, batch_size: int, run_method: RunMethod, worker_count: int) -> Job:
    # TensorFlow sizes its thread pools from the affinity.
    import dataclasses

    import keras
    import tensorflow as tf

    from jobs import keras_programs, program_specs

    strategy = (
        tf.distribute.MultiWorkerMirroredStrategy() if worker_count > 1 else tf.distribute.get_strategy()
    )
    step_count = _EXAMPLES_PER_CALL // batch_size
    spec = program_specs.sample_program(name, 0)
    spec = dataclasses.replace(spec, batch_size=batch_size, step_count=step_count)
    [x], y = spec.generate_data()
    with strategy.scope():
        model = keras_programs.build_model(spec)
        optimizer = keras.optimizers.Adam()
        optimizer.build(model.trainable_weights)

    def compute_gradients(x: Any, y: Any) -> Any:
        with tf.GradientTape() as tape:
            losses = keras.losses.sparse_categorical_crossentropy(y, model(x, training=True))
            loss = tf.reduce_sum(losses) / batch_size
        return loss, tape.gradient(loss, model.trainable_weights)

    if run_method == "strategy_run_xla":  # the all-reduce cannot be compiled, so only the gradients are
        compute_gradients = tf.function(compute_gradients, jit_compile=True)

    def train_step(x: Any, y: Any) -> Any:
        loss, gradients = compute_gradients(x, y)
        optimizer.apply(gradients, model.trainable_weights)
        return loss

    if run_method == "fusetape":
        from fusetape import loops  # not in the baselines' processes

        with strategy.scope():
            loop = loops.Loop(train_step, [model, optimizer], seed=0)
        return lambda: loop.run((x, y), batch_size=batch_size, verbose=0)

    run_step = tf.function(lambda *shard: strategy.run(train_step, shard))
    shard_size = batch_size // worker_count
    starts = range(strategy.cluster_resolver.task_id * shard_size, len(x), batch_size)
    shards = [[tf.constant(array[start : start + shard_size]) for array in (x, y)] for start in starts]
    return lambda: [run_step(*shard) for shard in shards]


if __name__ == "__main__":
    _run_worker(sys.argv[1], int(sys.argv[2]))
