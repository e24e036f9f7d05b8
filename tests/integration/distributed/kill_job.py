"""Kills one of two workers at a random time, restarts both, and prints one JSON line for each such run.

Usage, in a network namespace with only loopback:
    python kill_job.py DIRECTORY RUN_COUNT

The workers are forked before TensorFlow's runtime starts, which saves their imports.
"""

import json
import multiprocessing
import os
import random
import sys
import time
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from fusetape import loops
from fusetape.loops.checkpoints import manager

ADDRESSES = ["127.0.0.1:23001", "127.0.0.1:23002"]
TIMEOUT_SECONDS = 120
CONNECTION_ERROR_STATUS = 7
X = np.sin(np.arange(546, dtype="float32")).reshape(91, 6)


def run_worker(worker_index, checkpoint_dir, connection):
    """Sends the time after each epoch, and then the weights."""
    config = {"cluster": {"worker": ADDRESSES}, "task": {"type": "worker", "index": worker_index}}
    os.environ["TF_CONFIG"] = json.dumps(config)
    # Save a checkpoint after every call.
    manager._MIN_INTERVAL_SECONDS = 0
    manager._INTERVAL_PER_SAVE_TIME = 0
    with tf.distribute.MultiWorkerMirroredStrategy().scope():
        weight = tf.Variable(X[:6])
        optimizer = keras.optimizers.Adam(0.01)

        def train_step(x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(tf.nn.dropout(x, 0.2) @ weight - x))
            optimizer.apply([tape.gradient(loss, weight)], [weight])
            return loss

        loop = loops.Loop(train_step, [weight, optimizer], seed=0)
    try:
        callbacks = [lambda report: connection.send(report.epoch)]
        loop.run(X, epochs=20, batch_size=7, checkpoint_dir=checkpoint_dir, callbacks=callbacks, verbose=0)
    except ConnectionError:
        os._exit(CONNECTION_ERROR_STATUS)
    connection.send(weight.numpy().tolist())
    connection.recv()  # the chief serves the other worker until that is done too


def start_workers(checkpoint_dir):
    context = multiprocessing.get_context("fork")
    workers = []
    for worker_index in range(len(ADDRESSES)):
        connection, worker_connection = context.Pipe()
        process = context.Process(
            target=run_worker, args=(worker_index, checkpoint_dir, worker_connection), daemon=True
        )
        process.start()
        worker_connection.close()
        workers.append((process, connection))
    return workers


def receive_message(connection):
    assert connection.poll(TIMEOUT_SECONDS)
    return connection.recv()


def stop_workers(workers):
    for process, _ in workers:
        process.kill()
        process.join()


def train_to_end(checkpoint_dir):
    """Returns the epochs that the chief ran, and each worker's weights."""
    workers = start_workers(checkpoint_dir)
    messages = [[], []]
    for received, (_, connection) in zip(messages, workers, strict=True):
        while not (received and isinstance(received[-1], list)):
            received.append(receive_message(connection))
    stop_workers(workers)
    return messages[0][:-1], [received[-1] for received in messages]


def kill_worker(checkpoint_dir, rng):
    """Returns the index of the worker that was killed, and the exit status of the other."""
    workers = start_workers(checkpoint_dir)
    killed_index = rng.randrange(len(workers))
    process, connection = workers[killed_index]
    for _ in range(rng.randint(2, 12)):
        receive_message(connection)
    time.sleep(rng.uniform(0, 0.03))  # about one epoch, with its checkpoint
    process.kill()
    survivor, _ = workers[1 - killed_index]
    survivor.join(TIMEOUT_SECONDS)
    status = survivor.exitcode
    stop_workers(workers)
    return killed_index, status


def main(directory, run_count):
    _, expected_weights = train_to_end(directory / "uninterrupted")
    for run_index in range(run_count):
        checkpoint_dir = directory / f"run-{run_index}"
        killed_index, status = kill_worker(checkpoint_dir, random.Random(run_index))
        epochs, weights = train_to_end(checkpoint_dir)
        result = {
            "killed_index": killed_index,
            "raised_connection_error": status == CONNECTION_ERROR_STATUS,
            "survivor_status": status,
            "first_resumed_epoch": epochs[0],
            "has_same_weights": weights == expected_weights == [weights[0]] * 2,
        }
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
