"""Keeps the replicas' copies of each variable equal to the primary copy on the chief.

Everything else in the engine, such as checkpoints and rollbacks, knows only each worker's primary copies.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import tensorflow as tf

from fusetape.kernels.xla import private
from fusetape.layers.introspection.fingerprints import compute_checksum
from fusetape.layers.introspection.tracking import deduplicate_variables
from fusetape.loops.engine.distribution import update_distributed_copies
from fusetape.loops.engine.workers import Workers


class VariableCopies:
    """The copies of the variables of one loop. Each method takes primary copies."""

    def __init__(self, devices: Sequence[str], workers: Workers) -> None:
        self._devices = devices
        self._workers = workers
        self._copies: dict[int, list[tf.Variable]] = {}  # by the id of the first, one for each local device
        self._broadcast_ids: set[int] = set()

    def get_copies(self, variable: tf.Variable) -> list[tf.Variable]:
        """Returns the copy on each local device. It creates them for a variable that is not distributed."""
        if id(variable) not in self._copies:
            copies = list(private.get_variable_copies(variable))
            if len(copies) != len(self._devices):
                copies = [variable]
                for device in self._devices[1:]:
                    with tf.init_scope(), tf.device(device):
                        copies.append(tf.Variable(variable.read_value(), False, shape=variable.shape))
            self._copies[id(variable)] = copies
        return self._copies[id(variable)]

    def broadcast_values(self, variables: Sequence[tf.Variable]) -> None:
        """Gives each worker the chief's values, before a call. Training keeps them equal from then on."""
        pending = [x for x in variables if id(x) not in self._broadcast_ids or private.is_summed_on_read(x)]
        if self._workers.count > 1:
            self._send_differing_values(pending)
        self._broadcast_ids.update(map(id, variables))

    def update_local_copies(self, variables: Sequence[tf.Variable]) -> None:
        """Gives each local replica the primary values, before a call."""
        for variable in variables:
            for copy in self.get_copies(variable)[1:]:
                copy.assign(variable.read_value())

    def clear_summed_copies(self, variables: Iterable[tf.Variable]) -> None:
        """Zeroes all copies but one of each metric's variable, which TensorFlow reads as their sum."""
        for variable in filter(private.is_summed_on_read, variables):
            for copy in private.get_variable_copies(variable)[self._workers.is_chief :]:
                copy.assign(tf.zeros_like(copy))

    def forget_broadcasts(self) -> None:
        """Makes the workers compare every variable again before the next call."""
        self._broadcast_ids.clear()

    def finish_run(self, variables: Iterable[tf.Variable]) -> None:
        """Updates TensorFlow's own copies of `variables`, which a rollback or a checkpoint has bypassed."""
        variables = deduplicate_variables([*variables, *(copies[0] for copies in self._copies.values())])
        update_distributed_copies(variables)
        self.clear_summed_copies(variables)
        self.forget_broadcasts()

    def _send_differing_values(self, variables: Sequence[tf.Variable]) -> None:
        """Sends each of the chief's values that differs on any worker, such as a weight without a seed."""
        variables = [variable for variable in variables if variable.dtype != tf.string]
        arrays = [np.asarray(variable.read_value()) for variable in variables]
        specs = [f"{array.dtype}{array.shape}" for array in arrays]
        checksums = list(map(compute_checksum, arrays))
        messages = self._workers.all_gather([self._workers.is_chief, specs, checksums])
        chief_flags, all_specs, all_checksums = zip(*messages, strict=True)
        if any(other_specs != specs for other_specs in all_specs):
            raise ValueError("The workers have different variables. Each must build the same model.")
        for index, (variable, array) in enumerate(zip(variables, arrays, strict=True)):
            if any(other_checksums[index] != checksums[index] for other_checksums in all_checksums):
                content = self._workers.all_gather_bytes(array.tobytes())[chief_flags.index(True)]
                variable.assign(np.frombuffer(content, array.dtype).reshape(array.shape))
