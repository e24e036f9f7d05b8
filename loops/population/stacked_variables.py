"""Stacks the variables of a group's members, and runs a template's steps vectorized over them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow import Tensor

from fusetape.kernels.runtime_checks import skip_checks
from fusetape.kernels.types import ConcreteFunction
from fusetape.kernels.xla.tracing import disable_autograph
from fusetape.loops.engine.compiler import Compiler
from fusetape.loops.engine.options import EngineOptions
from fusetape.loops.engine.program_factory import ProgramFactory
from fusetape.loops.engine.trace_cache import TraceCache
from fusetape.loops.engine.tracer import Tracer
from fusetape.loops.engine.variables import get_local_variables
from fusetape.loops.population.members import WEIGHT_CATEGORY, Member, create_batch_spec
from fusetape.loops.population.step_template import StepTemplate, TracedPass
from fusetape.loops.population.vectorizing import (
    MaybeStacked,
    StackedTensor,
    VectorizationError,
    run_vectorized,
)
from fusetape.loops.runner import Runner


class StackedVariables:
    """For each variable that the template's steps use, one variable that holds its value for all members.

    There are three lists of stacked variables. The steps update `_current`, which stacks the members'
    variables. `_snapshot` holds the values of `_current` after each member's last successful epoch.
    `_auxiliary` stacks the template's hyperparameter vector and the variables that each epoch resets.

    Raises:
        VectorizationError: The members share a variable, or a step uses a resource outside its Trainer.
    """

    def __init__(self, template: StepTemplate, members: Sequence[Member]) -> None:
        self.template = template
        self.members = members
        passes = [traced for traced in (template.train_pass, template.test_pass) if traced.step_traces]
        handle_ids = _collect_handle_ids(passes)
        epoch_variables = [variable for traced in passes for variable in traced.epoch_variables]
        auxiliary = get_local_variables([template.hyperparameter_vector, *epoch_variables])
        handle_ids -= {id(variable.handle) for variable in auxiliary}

        template_variables = template.member.collect_variables()
        member_variables = [member.collect_variables() for member in members]
        used_keys = [key for key, variable in template_variables.items() if id(variable.handle) in handle_ids]
        have_same_keys = all(variables.keys() == template_variables.keys() for variables in member_variables)
        if len(used_keys) < len(handle_ids) or not have_same_keys:
            raise VectorizationError("their step uses a variable or table that its Trainer does not own")
        # For each stacked variable, the corresponding variable of each member.
        self._sources = [[variables[key] for variables in member_variables] for key in used_keys]
        if any(len(set(map(id, sources))) < len(sources) for sources in self._sources):
            raise VectorizationError("they share a variable")
        self._is_weight = [category == WEIGHT_CATEGORY for category, _ in used_keys]

        self._current = [_create_stacked_variable(sources) for sources in self._sources]
        self._snapshot = [tf.Variable(variable, trainable=False) for variable in self._current]
        self._auxiliary = [_create_stacked_variable([variable] * len(members)) for variable in auxiliary]
        traced_variables = [template_variables[key] for key in used_keys] + auxiliary
        pairs = zip(traced_variables, self._current + self._auxiliary, strict=True)
        self._stacked_by_handle = {id(traced.handle): stacked for traced, stacked in pairs}
        self._runners: dict[tuple[TracedPass, bool], Runner] = {}

    def get_runner(self, traced_pass: TracedPass, shares_batch: bool) -> Runner:
        """Returns the cached Runner of a `_VectorizedPass` with these arguments."""
        key = (traced_pass, shares_batch)
        if key not in self._runners:
            self._runners[key] = self._create_runner(traced_pass, shares_batch)
        return self._runners[key]

    def run_trace(self, trace: ConcreteFunction, inputs: Sequence[MaybeStacked] = ()) -> list[Tensor]:
        """Runs one of the template's traces for all members, on the stacked variables."""
        with skip_checks():  # the trace already checks each member's indices
            return run_vectorized(trace, inputs, self._stacked_by_handle, len(self.members))

    def update_snapshot(self, member_mask: np.ndarray) -> None:
        """Copies the current values into the snapshot, for the members where `member_mask` is True."""
        for current, snapshot in zip(self._current, self._snapshot, strict=True):
            if member_mask.all():
                snapshot.assign(current)
            else:
                mask_shape = [-1] + [1] * (current.shape.rank - 1)
                snapshot.assign(tf.where(member_mask.reshape(mask_shape), current, snapshot))

    def copy_to_members(self, weights_only: bool = False) -> None:
        """Assigns the snapshot to the members' variables."""
        for sources, snapshot, is_weight in zip(self._sources, self._snapshot, self._is_weight, strict=True):
            if weights_only and not is_weight:
                continue
            values = tf.unstack(StackedTensor(snapshot).standard_layout)
            for variable, value in zip(sources, values, strict=True):
                # The raw op skips the Python overhead of `assign`.
                tf.raw_ops.AssignVariableOp(resource=variable.handle, value=value)

    def copy_from_members(self) -> None:
        """Loads the members' variables and hyperparameters, and makes them the snapshot too."""
        self.reload_hyperparameters([variable for sources in self._sources for variable in sources])

    def reload_hyperparameters(self, member_variables: Sequence[tf.Variable]) -> None:
        """Loads the members' hyperparameters, and each stacked variable with a source in the argument."""
        reloaded_ids = set(map(id, member_variables))
        for sources, current, snapshot in zip(self._sources, self._current, self._snapshot, strict=True):
            if not reloaded_ids.isdisjoint(map(id, sources)):
                current.assign(_stack_values(sources))
                snapshot.assign(current)
        hyperparameter_values = [self.template.get_hyperparameter_values(member) for member in self.members]
        self._auxiliary[0].assign(np.stack(hyperparameter_values))

    def _create_runner(self, traced_pass: TracedPass, shares_batch: bool) -> Runner:
        # Checkpoints store the variables in this order.
        state = self._current + self._auxiliary
        if traced_pass is self.template.train_pass:
            state += self._snapshot
        # The template has cast the inputs, and its member's trace cache detects mutations.
        options = EngineOptions(jit_compile=True, stop_on_divergence=False, cast_float64=False)
        compiler = Compiler(Tracer(state, seed=None), TraceCache({}), options)
        vectorized_pass = _VectorizedPass(self, traced_pass, shares_batch)
        return Runner(compiler, ProgramFactory(compiler, vectorized_pass.run_step, [vectorized_pass]))


class _VectorizedPass:
    """Runs a TracedPass for all members. A Runner uses `run_step` as its step, and this object as its metric.

    Args:
        variables: The stacked variables of the members.
        traced_pass: The template's training or test pass.
        shares_batch: Whether all members read the same batch, instead of one slice of it each.
    """

    name = "members"

    def __init__(self, variables: StackedVariables, traced_pass: TracedPass, shares_batch: bool) -> None:
        self._variables = variables
        self._traced_pass = traced_pass
        self._slice_count = 1 if shares_batch else len(variables.members)

    @disable_autograph
    def run_step(self, batch: Any) -> dict[str, Tensor]:
        """Runs one step of every member. It returns no scalars, because `result` reports them by member."""
        tensors = [tensor for tensor in tf.nest.flatten(batch) if tensor is not None]
        batch_spec = create_batch_spec(batch, tensors[0].shape[0] // self._slice_count)
        inputs = [self._split_by_member(tensor) for tensor in tensors]
        self._variables.run_trace(self._traced_pass.step_traces[repr(batch_spec)], inputs)
        return {}

    def reset_state(self) -> None:
        self._variables.run_trace(self._traced_pass.reset_trace)

    def result(self) -> dict[str, Tensor]:
        results = self._variables.run_trace(self._traced_pass.result_trace)
        return dict(zip(self._traced_pass.result_names, results, strict=True))

    def _split_by_member(self, tensor: Tensor) -> MaybeStacked:
        if self._slice_count == 1:
            return tensor
        slices = tf.reshape(tensor, [self._slice_count, -1, *tensor.shape[1:]])
        return StackedTensor.from_standard_layout(slices)


def _collect_handle_ids(passes: Sequence[TracedPass]) -> set[int]:
    """Returns the ids of the resource handles that the traces of `passes` capture."""
    handle_ids: set[int] = set()
    for traced_pass in passes:
        for trace in (*traced_pass.step_traces.values(), traced_pass.reset_trace, traced_pass.result_trace):
            handle_ids.update(id(tensor) for tensor in trace.captured_inputs if tensor.dtype == tf.resource)
    return handle_ids


def _create_stacked_variable(variables: Sequence[tf.Variable]) -> tf.Variable:
    return tf.Variable(_stack_values(variables), trainable=False)


def _stack_values(variables: Sequence[tf.Variable]) -> Tensor:
    return StackedTensor.from_standard_layout(tf.stack(variables)).tensor
