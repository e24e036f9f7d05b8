"""`lbfgs`: full-batch L-BFGS, with SciPy's optimizer on a compiled loss and gradient."""

import contextlib
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf
from tensorflow import Tensor

from fusetape.kernels.types import Json, Nest
from fusetape.kernels.xla import private
from fusetape.kernels.xla.tracing import convert_with_autograph
from fusetape.layers.introspection import tracking
from fusetape.layers.introspection.fingerprints import compute_checksum, compute_digest
from fusetape.layers.saving import checkpoint_keys as keys
from fusetape.loops.callbacks import Callback, Report
from fusetape.loops.data import checks
from fusetape.loops.data.chunks import Chunk
from fusetape.loops.data.feeds import create_feed
from fusetape.loops.engine.checked_call import CheckedCall, create_checked_call
from fusetape.loops.engine.compiler import Compiler, FlatCall
from fusetape.loops.engine.distribution import check_no_strategy
from fusetape.loops.engine.failures import StepFailedError
from fusetape.loops.engine.options import EngineOptions, JitCompile
from fusetape.loops.engine.program import CallResult, Program, StepRange
from fusetape.loops.engine.rollback import VariableSnapshot
from fusetape.loops.engine.tracer import Tracer
from fusetape.loops.engine.variables import get_captured_variables, get_local_variables
from fusetape.loops.loop import create_trace_cache, resolve_run_length
from fusetape.loops.runner import DirectoryPath, History, Runner

# The codes in which SciPy's `setulb` reports its status. Any other code means that it has terminated.
_TASK_START = 0
_TASK_ITERATION_DONE = 1
_TASK_EVALUATE = 3
_MAX_LINE_SEARCH_STEPS = 50

# The names of the optimizer's arrays. Checkpoints store them, in the order of `_create_arrays`.
_PARAMETERS = "x"
_VARIABLE_DIGEST = "seen"
_LOSS = "f"
_GRADIENT = "g"
_FLOAT_WORKSPACE = "wa"
_SAVED_FLOATS = "dsave"
_INTEGER_WORKSPACE = "iwa"
_TASK = "task"
_SAVED_FLAGS = "lsave"
_SAVED_INTEGERS = "isave"
_LINE_SEARCH_TASK = "ln_task"


def lbfgs(
    loss_function: Callable[[], Tensor],
    model: Nest,
    steps: int = 500,
    *,
    memory: int = 50,
    report_every: int = 100,
    callbacks: Sequence[Callback] = (),
    checkpoint_dir: DirectoryPath = None,
    verbose: int = 1,
    seed: int | None = None,
    jit_compile: JitCompile = "auto",
    allow_changes: bool = False,
) -> History:
    """Minimizes a loss over the trainable weights with full-batch L-BFGS.

    It runs SciPy's L-BFGS-B without bounds, and stops early once that makes no more progress. Random ops in
    the loss produce the same values in every evaluation.

    Args:
        loss_function: Takes no arguments, and returns a scalar.
        model: Layers, modules or variables, in float32 or float64. They may be unbuilt.
        steps: The maximum number of iterations, each with one line search.
        memory: The number of previous steps in the approximation of the Hessian.
        report_every: The number of steps that count as an epoch, for the history and the callbacks.
        callbacks: As for `Loop.run`.
        checkpoint_dir: As for `Loop.run`.
        verbose: As for `Loop.run`.
        seed: As for `Loop`.
        jit_compile: As for `Loop`.
        allow_changes: As for `Loop.run`. A changed loss restarts the optimizer from the saved weights.

    Returns:
        A dict whose "loss" lists the loss after every `report_every` steps, and after the last step.

    Raises:
        CheckError: A runtime check failed.
        DivergenceError: The loss or its gradient is not finite at the initial weights.
        TypeError: `loss_function` is not callable, or does not return a scalar.
        ValueError: A weight has a constraint, the loss depends on no trainable weight, or `checkpoint_dir`
            holds a different run.

    Example:
        >>> import tensorflow as tf
        >>> from fusetape import loops
        >>> x = tf.Variable(0.0)
        >>> history = loops.lbfgs(lambda: (x - 3) ** 2, x, verbose=0)
        >>> round(float(x), 3)
        3.0
    """
    if not callable(loss_function):
        raise TypeError(f"`loss_function` must be a function. Received: loss_function={loss_function!r}.")
    compiler = Compiler(
        Tracer(model, seed), create_trace_cache(loss_function, model), EngineOptions(jit_compile)
    )
    program = _LbfgsProgram(compiler, loss_function, checks.validate_integer("memory", memory, 1))
    check_no_strategy(compiler.tracer.state, "lbfgs")
    runner = Runner(compiler, program.get_program, user_seed=seed)
    epoch_length, epoch_count = resolve_run_length(None, steps, report_every)
    feed = create_feed(None, None, True, checks.check_all_finite, epoch_length)
    return runner.run_feed(
        feed, epoch_count, [program, *callbacks], checkpoint_dir, verbose, allow_changes=allow_changes
    )


class _LbfgsProgram(Program):
    """Runs SciPy's L-BFGS-B iterations behind the `Program` interface.

    It is also a callback: it stops the run when the optimizer terminates, and checkpoints SciPy's work
    arrays through `get_state` and `set_state`.
    """

    checkpoint_key = keys.LBFGS_CALLBACK

    def __init__(self, compiler: Compiler, loss_function: Callable[[], Tensor], memory: int) -> None:
        super().__init__(compiler)
        self.result_shapes = {"loss": ()}
        self._loss_function = loss_function
        self._memory = memory
        self._objective: CheckedCall | None = None
        self._weights: list[tf.Variable] = []
        self._arrays: dict[str, np.ndarray] = {}

    def get_program(self, _: Chunk) -> Program:
        """Returns itself. If the loss function was mutated, it is retraced and the optimizer restarts."""
        objective = self._compiler.compile_program("lbfgs", self._compile_objective)
        if objective is not self._objective:
            self._objective = objective
            self.graph = objective.trace.graph
            self.uses_xla = self._compiler.uses_xla
            self._arrays = self._create_arrays()
        return self

    def run_steps(self, inputs: list[Tensor], steps: StepRange, totals: Sequence[float] | None) -> CallResult:
        snapshot = VariableSnapshot.capture_values(self.get_variables())
        previous_arrays = {name: array.copy() for name, array in self._arrays.items()}
        if not np.array_equal(self._arrays[_VARIABLE_DIGEST], self._hash_variables()):
            self._arrays = self._create_arrays()  # a callback has assigned a variable
        failure = None
        for _ in range(steps.step_count):
            if failure or self._has_terminated:
                break
            failure = self._run_iteration()
        loss = float(self._arrays[_LOSS])
        self._assign_weights(self._arrays[_PARAMETERS])
        self._arrays[_VARIABLE_DIGEST] = self._hash_variables()
        if failure or not np.isfinite(loss):  # the run rolls back the variables
            self._arrays = previous_arrays
        return CallResult(np.empty((1, 0)), np.array([[loss]]), True, failure, snapshot)

    def __call__(self, report: Report) -> None:
        if self._has_terminated:
            report.stop()

    def get_state(self) -> tuple[Json, Sequence[np.ndarray]]:
        return list(self._arrays), list(self._arrays.values())

    def set_state(self, state: Json, arrays: Sequence[np.ndarray]) -> None:
        if [array.shape for array in arrays] != [array.shape for array in self._arrays.values()]:
            raise ValueError(
                f"The checkpoint is of a run with another `memory`. Received: memory={self._memory}. "
                "Pass the original value, or another checkpoint_dir."
            )
        self._arrays = dict(zip(state, map(np.array, arrays), strict=True))

    @property
    def _has_terminated(self) -> bool:
        return self._arrays[_TASK][0] not in (_TASK_START, _TASK_ITERATION_DONE)

    @property
    def _weight_sizes(self) -> list[int]:
        return [weight.shape.num_elements() for weight in self._weights]

    def _create_arrays(self) -> dict[str, np.ndarray]:
        """Returns the state of an optimizer that starts at the current weights, in the sizes of `setulb`."""
        parameters = self._flatten_weights()
        memory = self._memory
        return {
            _PARAMETERS: parameters,
            _VARIABLE_DIGEST: self._hash_variables(),
            _LOSS: np.zeros(()),
            _GRADIENT: np.zeros(parameters.size),
            _FLOAT_WORKSPACE: np.zeros((2 * memory + 5) * parameters.size + 11 * memory**2 + 8 * memory),
            _SAVED_FLOATS: np.zeros(29),
            _INTEGER_WORKSPACE: np.zeros(3 * parameters.size, np.int32),
            _TASK: np.zeros(2, np.int32),
            _SAVED_FLAGS: np.zeros(4, np.int32),
            _SAVED_INTEGERS: np.zeros(44, np.int32),
            _LINE_SEARCH_TASK: np.zeros(2, np.int32),
        }

    def _run_iteration(self) -> str | None:
        """Runs one line search, and returns the message of a runtime check that failed in it, if any."""
        assert self._objective is not None
        arrays = self._arrays
        bound_types = np.zeros(arrays[_PARAMETERS].size, np.int32)  # 0 means unbounded
        while True:
            is_first_evaluation = arrays[_TASK][0] == _TASK_START
            self._advance_optimizer(bound_types)
            if arrays[_TASK][0] != _TASK_EVALUATE:
                return None
            try:
                outputs = self._objective.call(tf.constant(arrays[_PARAMETERS]))
                loss, gradient, check_status = map(np.asarray, outputs)
            except StepFailedError as error:
                return str(error)
            if check_status[0]:
                return self._objective.check_registry.describe_status(check_status.tolist())
            if np.isfinite(loss) and np.isfinite(gradient).all():
                arrays[_LOSS][...] = loss
                arrays[_GRADIENT][...] = gradient
            elif is_first_evaluation:
                arrays[_LOSS][...] = np.nan
                return None
            else:  # a larger finite loss makes the line search backtrack
                arrays[_LOSS][...] = 2 * abs(arrays[_LOSS]) + 1
                arrays[_GRADIENT][...] = 0

    def _advance_optimizer(self, bound_types: np.ndarray) -> None:
        """Calls `setulb`, which updates the arrays in place, until it needs an evaluation or ends a step."""
        arrays = self._arrays
        private.run_lbfgs_iteration(
            self._memory,
            arrays[_PARAMETERS],
            arrays[_PARAMETERS],  # the lower bounds, which are unused
            arrays[_PARAMETERS],  # the upper bounds, which are unused
            bound_types,
            arrays[_LOSS],
            arrays[_GRADIENT],
            0.0,  # the tolerance for the loss
            0.0,  # the tolerance for the gradient
            arrays[_FLOAT_WORKSPACE],
            arrays[_INTEGER_WORKSPACE],
            arrays[_TASK],
            arrays[_SAVED_FLAGS],
            arrays[_SAVED_INTEGERS],
            arrays[_SAVED_FLOATS],
            _MAX_LINE_SEARCH_STEPS,
            arrays[_LINE_SEARCH_TASK],
        )

    def _compile_objective(self) -> CheckedCall:
        """Returns the compiled function from the flat parameters to the loss and the flat gradient."""
        loss_trace = self._compiler.trace_function(self._compute_loss)  # also builds the model
        self._captured_variables = get_captured_variables(loss_trace)
        self._weights = _get_trainable_variables(self.state)
        random_states = [variable for variable in self.get_variables() if variable.dtype.is_integer]

        def freeze_random_state(call: FlatCall, _: object) -> FlatCall:
            def call_and_restore(parameters: Tensor) -> Sequence[Tensor]:
                snapshot = VariableSnapshot.capture_values(random_states)
                outputs = call(parameters)
                snapshot.restore_values()
                return outputs

            return call_and_restore

        parameters = tf.constant(self._flatten_weights(), tf.float64)
        specs = [tf.TensorSpec.from_tensor(parameters)]
        objective = create_checked_call(
            self._compiler, self._compute_loss_and_gradient, specs, freeze_random_state
        )
        if self._compiler.uses_xla:  # compile now, while "auto" can still fall back to running without XLA
            with contextlib.suppress(StepFailedError):  # the first step reports it
                objective.call(parameters)
        return objective

    def _compute_loss(self) -> Tensor:
        return convert_with_autograph(self._loss_function)()

    def _compute_loss_and_gradient(self, parameters: Tensor) -> tuple[Tensor, Tensor]:
        for weight, values in zip(self._weights, tf.split(parameters, self._weight_sizes), strict=True):
            weight.assign(tf.cast(tf.reshape(values, weight.shape), weight.dtype))
        with tf.GradientTape() as tape:
            loss = self._compute_loss()
        if not tf.is_tensor(loss) or loss.shape.num_elements() != 1:
            raise TypeError(f"`loss_function` must return a scalar tensor, but returned {loss!r:.200}.")
        gradients = tape.gradient(loss, self._weights)
        if all(gradient is None for gradient in gradients):
            raise ValueError("The result of `loss_function` does not depend on the weights of `model`.")
        flat_gradients = []
        for gradient, weight in zip(gradients, self._weights, strict=True):
            if gradient is None:
                gradient = tf.zeros_like(weight)
            flat_gradients.append(tf.cast(tf.reshape(gradient, [-1]), tf.float64))
        return tf.cast(tf.reshape(loss, []), tf.float64), tf.concat(flat_gradients, 0)

    def _flatten_weights(self) -> np.ndarray:
        return np.concatenate([np.ravel(weight.numpy()) for weight in self._weights]).astype(np.float64)

    def _assign_weights(self, parameters: np.ndarray) -> None:
        offsets = np.cumsum(self._weight_sizes)[:-1]
        for weight, values in zip(self._weights, np.split(parameters, offsets), strict=True):
            weight.assign(values.reshape(weight.shape).astype(weight.dtype.as_numpy_dtype))

    def _hash_variables(self) -> np.ndarray:
        """Returns a digest of every variable that the loss may read, as an array of bytes."""
        checksums = [compute_checksum(variable.numpy()) for variable in self.get_variables()]
        return np.frombuffer(compute_digest(checksums).encode(), np.uint8)


def _get_trainable_variables(model: Nest) -> list[tf.Variable]:
    """Returns the trainable weights of the modules in `model`, followed by its plain trainable variables."""
    plain_variables = filter(tracking.is_variable, tracking.iter_leaves(model))
    weights = tracking.get_trainable_weights(model)
    weights = weights + [variable for variable in plain_variables if variable.trainable]
    if not weights:
        raise ValueError("The model has no trainable weights.")
    for weight in weights:
        if weight.constraint is not None:
            raise ValueError(
                f"lbfgs cannot enforce the constraint on {tracking.get_variable_name(weight)}. "
                "Remove it, or use a Loop."
            )
    return get_local_variables(weights)
