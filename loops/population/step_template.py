"""Traces one member's training and test steps, to be vectorized over all members of its group."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow import Tensor

from fusetape.kernels.types import ConcreteFunction, Nest
from fusetape.layers.introspection import tracking
from fusetape.layers.saving import checkpoint_keys as keys
from fusetape.loops.engine.compiler import Compiler
from fusetape.loops.engine.multi_step import compute_batch_means
from fusetape.loops.engine.variables import are_all_finite, get_local_variables
from fusetape.loops.population.members import Member, trace_step
from fusetape.loops.population.vectorizing import VectorizationError
from fusetape.loops.rewrites.check_registry import CheckRegistry, create_ok_status
from fusetape.loops.trainer import hyperparameters


class StepTemplate:
    """The first member's steps, traced to read its hyperparameters from a variable so that others can differ.

    Args:
        members: Members with equal step keys.
        train_batch_specs: The TensorSpecs of each training batch size.
        test_batch_specs: The TensorSpecs of each validation batch size.

    Attributes:
        member: The member whose steps are traced.
        hyperparameter_vector: The variable from which the traces read the hyperparameters.

    Raises:
        VectorizationError: A step has fallback ops.
    """

    def __init__(
        self, members: Sequence[Member], train_batch_specs: Sequence[Nest], test_batch_specs: Sequence[Nest]
    ) -> None:
        self.member = members[0]
        # A dropout rate that is 0 in every member stays a constant, so that the step omits the dropout.
        self._traced_paths = [
            path
            for path in self.member.hyperparameter_refs
            if not all(member.hyperparameter_refs[path].is_disabled for member in members)
        ]
        self.hyperparameter_vector = tf.Variable(self.get_hyperparameter_values(self.member), trainable=False)
        self._read_indices: set[int] = set()
        trainer = self.member.trainer
        self.train_pass = TracedPass(self, trainer.train_step, trainer.loop.compiler, train_batch_specs)
        self.test_pass = TracedPass(self, trainer.test_step, trainer.test_loop.compiler, test_batch_specs)

    def get_hyperparameter_values(self, member: Member) -> np.ndarray:
        """Returns the value of `hyperparameter_vector` for `member`."""
        return np.array([member.hyperparameter_refs[path].value for path in self._traced_paths], np.float64)

    def is_compatible(self, member: Member) -> bool:
        """Returns whether the traces read every hyperparameter in which `member` differs from the template.

        They do not read one that Python code consumes, or that a cached `tf.function` has captured.
        """
        for path, ref in member.hyperparameter_refs.items():
            if path not in self._traced_paths and not ref.is_disabled:
                return False
        is_different = self.get_hyperparameter_values(member) != self.hyperparameter_vector.numpy()
        return self._read_indices.issuperset(np.flatnonzero(is_different))

    @contextlib.contextmanager
    def trace_hyperparameters(self) -> Iterator[None]:
        """Makes the block read the hyperparameters from the vector, and records which of them it reads."""
        refs = [self.member.hyperparameter_refs[path] for path in self._traced_paths]
        with hyperparameters.read_from_vector(refs, self.hyperparameter_vector) as traced_floats:
            yield
        self._read_indices |= {index for index, value in enumerate(traced_floats) if value.is_read}


class TracedPass:
    """One member's training or test step, which accumulates its scalars and check status in variables.

    Attributes:
        check_registry: Decodes the check status.
        step_traces: The rewritten step for each batch size, by the `repr` of the batch's TensorSpecs.
        result_names: The names of the outputs of `result_trace`, once that is traced.
    """

    def __init__(
        self,
        template: StepTemplate,
        step: Callable[..., Mapping[str, Tensor]],
        compiler: Compiler,
        batch_specs: Sequence[Nest],
    ) -> None:
        self._template = template
        self._step = step
        self._compiler = compiler
        self._trainer = template.member.trainer
        self._check_status = tf.Variable(create_ok_status(), trainable=False)
        self._example_count = _create_accumulator()
        self._totals: dict[str, tf.Variable] = {}
        self.check_registry = CheckRegistry()
        self.result_names: list[str] = []
        self.step_traces = {
            repr(batch_spec): self._trace_and_rewrite(batch_spec) for batch_spec in batch_specs
        }

    @property
    def epoch_variables(self) -> list[tf.Variable]:
        """The variables that each epoch resets."""
        variables = self._get_accumulators()
        for metric in self._trainer.metric_collection.metrics.values():
            if metric:
                variables += metric.variables
        return get_local_variables(variables)

    @functools.cached_property
    def reset_trace(self) -> ConcreteFunction:
        """A function that resets `epoch_variables`."""

        def reset_state() -> None:
            self._trainer.metric_collection.reset_state()
            for variable in self._get_accumulators():
                variable.assign(tf.zeros(variable.shape, variable.dtype))

        return _trace_for_xla(reset_state)

    @functools.cached_property
    def result_trace(self) -> ConcreteFunction:
        """A function that returns the epoch's means and metrics, a finiteness flag and the check status."""

        def compute_results() -> list[Tensor]:
            results = {name: total / self._example_count for name, total in self._totals.items()}
            results |= self._trainer.metric_collection.result()
            weights = get_local_variables(tracking.get_trainable_weights(self._trainer.model))
            results[keys.MEMBER_IS_FINITE] = are_all_finite([results["loss"], *weights])
            results[keys.MEMBER_CHECK_STATUS] = self._check_status.read_value()
            self.result_names = list(results)
            return list(results.values())

        return _trace_for_xla(compute_results)

    def _get_accumulators(self) -> list[tf.Variable]:
        return [self._check_status, self._example_count, *self._totals.values()]

    def _trace_and_rewrite(self, batch_spec: Nest) -> ConcreteFunction:
        trace = trace_step(self._run_and_accumulate, batch_spec, self._compiler)
        rewritten = self._compiler.rewrite_trace(trace, self.check_registry, optimize_matmuls=False)
        if not rewritten.is_compiled:
            raise VectorizationError(f"their step has fallback ops: {', '.join(rewritten.fallback_ops)}")

        def run_step(*inputs: Tensor) -> None:
            _, check_status = rewritten(inputs, self._check_status.read_value())
            self._check_status.assign(check_status)

        return _trace_for_xla(run_step, *trace.structured_input_signature[0])

    def _run_and_accumulate(self, *batch: Nest) -> None:
        with self._template.trace_hyperparameters():
            scalars = self._step(*batch)
        batch_size = tf.nest.flatten(batch)[0].shape[0]
        self._example_count.assign_add(batch_size)
        for name, mean in zip(scalars, compute_batch_means(scalars), strict=True):
            if name not in self._totals:
                with tf.init_scope():
                    self._totals[name] = _create_accumulator()
            self._totals[name].assign_add(mean * batch_size)


def _create_accumulator() -> tf.Variable:
    return tf.Variable(0.0, trainable=False, dtype=tf.float64)


def _trace_for_xla(function: Callable[..., Any], *input_specs: tf.TensorSpec) -> ConcreteFunction:
    return tf.function(function, jit_compile=True, autograph=False).get_concrete_function(*input_specs)
