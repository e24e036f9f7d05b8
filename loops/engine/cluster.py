"""The devices, workers and variable copies of a mirrored strategy."""

import contextlib
import functools
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from typing import TypeVar

import tensorflow as tf

from fusetape.kernels.xla import private
from fusetape.loops.engine.distribution import get_strategy
from fusetape.loops.engine.variable_copies import VariableCopies
from fusetape.loops.engine.variables import get_state_variables
from fusetape.loops.engine.workers import Workers
from fusetape.loops.sharding.collectives import Group
from fusetape.loops.sharding.layouts import Sharded, split_evenly
from fusetape.loops.sharding.sharded_trace import Replica

T = TypeVar("T")

_SUPPORTED_STRATEGIES = (tf.distribute.MirroredStrategy, tf.distribute.MultiWorkerMirroredStrategy)
_FIRST_GROUP_KEY = 2**30  # strategies number their own groups from 1
# After one local replica has raised, the others may still have to compile their next region.
_ABORT_TIMEOUT_SECONDS = 120


class Cluster:
    """What one loop needs of a strategy. Every worker must create its loops in the same order.

    Attributes:
        devices: The devices of this worker. The first has the primary copy of each variable.
        replicas: The replica on each of `devices`.
        replica_count: The number of replicas on all workers.
        workers: Sends messages to the other workers.
        copies: Keeps the replicas' variables equal.

    Raises:
        ValueError: `strategy` is not one of the two mirrored strategies.
    """

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        if not isinstance(strategy, _SUPPORTED_STRATEGIES):
            raise ValueError(
                "Only MirroredStrategy and MultiWorkerMirroredStrategy are supported. "
                f"Received: {type(strategy).__name__}."
            )
        self.devices: Sequence[str] = strategy.extended.worker_devices
        self.replica_count: int = strategy.num_replicas_in_sync
        worker_group = self._create_group(self.devices[:1])
        self.workers = Workers(worker_group, self.devices[0], strategy.extended.should_checkpoint)
        self.copies = VariableCopies(self.devices, self.workers)
        group = self._create_group(self.devices)
        queries = [functools.partial(_find_position, group, device) for device in self.devices]
        with self.workers.translate_errors():
            positions = self.run_on_devices(queries)
        self.replicas = [Replica(group, position, index == 0) for index, position in enumerate(positions)]

    @contextlib.contextmanager
    def enter_run(self, state: object) -> Iterator[None]:
        """Returns the context of a run that trains `state`. All copies of a variable are equal after it."""
        with private.leave_strategy_scope(), tf.device(self.devices[0]), self.workers.translate_errors():
            try:
                yield
            finally:
                self.copies.finish_run(get_state_variables(state))

    def get_local_rows(self, batch_size: int) -> slice:
        """Returns the rows of a batch that this worker's replicas train on."""
        layout = split_evenly(tf.TensorSpec([batch_size]), 0, self.replica_count)
        if not isinstance(layout, Sharded):
            return slice(None)
        positions = [replica.position for replica in self.replicas]
        return slice(layout.bounds[min(positions)], layout.bounds[max(positions) + 1])

    def run_on_devices(self, calls: Sequence[Callable[[], T]]) -> list[T]:
        """Runs each of `calls` on its local device, all at once, and returns their results."""

        def run_call(device: str, call: Callable[[], T]) -> T:
            with tf.device(device):
                return call()

        if len(calls) == 1:
            return [run_call(self.devices[0], calls[0])]
        with futures.ThreadPoolExecutor(len(calls)) as executor:
            results = [executor.submit(run_call, *pair) for pair in zip(self.devices, calls, strict=True)]
            finished, running = futures.wait(results, return_when=futures.FIRST_EXCEPTION)
            if futures.wait(running, _ABORT_TIMEOUT_SECONDS).not_done:  # they wait for the one that failed
                private.abort_collective_ops("Another replica has failed.")
        errors = [result.exception() for result in results if result in finished]
        if any(errors):
            raise next(filter(None, errors))
        return [result.result() for result in results]

    def _create_group(self, local_devices: Sequence[str]) -> Group:
        """Returns the group of these devices on every worker. TensorFlow binds its key to them for good."""
        worker_count = self.replica_count // len(self.devices)
        specs = map(tf.DeviceSpec.from_string, local_devices)
        names = [worker_count, *sorted((spec.device_type, spec.device_index) for spec in specs)]
        key = _FIRST_GROUP_KEY + zlib.crc32(repr(names).encode()) % _FIRST_GROUP_KEY
        return Group(key, worker_count * len(local_devices))


def create_cluster(state: object) -> Cluster | None:
    """Returns the cluster of the current scope's strategy, or else of that of `state`, if there is one."""
    strategy = get_strategy(state)
    return None if strategy is None else Cluster(strategy)


def _find_position(group: Group, device: str) -> int:
    """Returns the index of the row that an all-gather of `group` takes from `device`."""
    if group.size == 1:
        return 0
    checksum = zlib.crc32(device.encode())
    return list(group.all_gather(tf.constant([checksum], tf.int64)).numpy()[:, 0]).index(checksum)
