"""`generate_tokens`, which selects between the compiled loop and recomputation."""

import collections
import logging
import math
import numbers
import threading
from types import MethodType
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike
from tensorflow import Tensor

from fusetape.kernels.xla.matmul_layouts import get_accumulation_dtype
from fusetape.layers.core import calling
from fusetape.layers.core.randomness import generate_seed
from fusetape.layers.introspection.tracking import LayerLike
from fusetape.loops.data.checks import validate_integer
from fusetape.loops.engine.checked_call import CheckedCall, create_checked_call
from fusetape.loops.engine.compiler import Compiler
from fusetape.loops.engine.failures import StepFailedError
from fusetape.loops.engine.options import EngineOptions
from fusetape.loops.engine.output_info import trace_forward_pass
from fusetape.loops.engine.trace_cache import TraceCache
from fusetape.loops.engine.tracer import Tracer
from fusetape.loops.generation.decoding import PROMPT_CHUNK_LENGTH, DecodingLoop
from fusetape.loops.generation.sampling import Sampler
from fusetape.loops.generation.tracing import trace_model
from fusetape.loops.generation.values import UncacheableError

logger = logging.getLogger(__name__)

_MIN_CACHE_LENGTH = 128
# A program refers to its model, so a weak dictionary would never release either.
_MAX_CACHED_MODELS = 4
_generators: "collections.OrderedDict[tuple[int, ...], _Generator]" = collections.OrderedDict()
_generators_lock = threading.Lock()


def generate_tokens(
    model: LayerLike,
    prompt: ArrayLike,
    token_count: int,
    temperature: float = 0.0,
    top_k: int | None = None,
    seed: int | None = None,
) -> np.ndarray:
    """Continues each prompt with tokens from a language model.

    Each token is sampled from `softmax(model(tokens so far)[:, -1] / temperature)`. If the model's graph
    shows that positions interact only in causal `Attention` layers, all tokens come from one compiled loop
    with key-value caches. Any other model is called on the whole sequence for each token, which is much
    slower, and a warning names the op or layer that prevents caching.

    Args:
        model: A layer, module or function that maps tokens of shape `(batch, length)` to logits of shape
            `(batch, length, vocabulary)`. It is called with `training=False`.
        prompt: Integers of shape `(batch, prompt_length)`, with at least one token.
        token_count: The number of tokens to add.
        temperature: 0 selects the highest logit. A higher value makes the distribution more uniform.
        top_k: Restricts sampling to this many highest logits. Defaults to all.
        seed: Determines the samples. By default, each call has a new seed.

    Returns:
        The new tokens, of shape `(batch, token_count)`. They are int64 if `prompt` is an int64 array or
        tensor, and otherwise int32. The model receives the same dtype.

    Raises:
        TypeError: `model` is not callable, or `prompt`, `token_count`, `top_k` or `seed` is not integral.
        ValueError: An argument is out of range, or `prompt` or the model's output has another shape.
        CheckError: A token or position is outside its `Embedding`, or the logits include NaN.

    Example:
        >>> from fusetape import layers, loops
        >>> attention = layers.Attention(2, is_causal=True, rotary=True)
        >>> model = layers.Sequential([layers.Embedding(50, 8), layers.Residual(attention), layers.Dense(50)])
        >>> loops.generate_tokens(model, [[3, 1, 4]], 10, temperature=0.8, top_k=5, seed=0).shape
        (1, 10)
    """
    if not callable(model):
        raise TypeError(f"`model` must be a layer, module or function. Received: {model!r}.")
    prompt = _validate_prompt(prompt)
    token_count = validate_integer("token_count", token_count, 0)
    if not (isinstance(temperature, numbers.Real) and 0 <= float(temperature) < math.inf):
        raise ValueError(f"`temperature` must be a finite number, at least 0. Received: {temperature!r}.")
    if top_k is not None:
        top_k = validate_integer("top_k", top_k, 1)
    if seed is not None:
        seed = validate_integer("seed", seed, 0)
    sampler = Sampler(is_greedy=True, top_k=None)
    if temperature:
        sampler = Sampler(is_greedy=False, top_k=top_k)
        seed = generate_seed() if seed is None else seed
    request = _Request(
        tokens=np.pad(prompt, [(0, 0), (0, token_count)]),
        prompt_length=prompt.shape[1],
        sampler=sampler,
        temperature=tf.constant(float(temperature)),
        seed=tf.constant((seed or 0) % 2**63, tf.int64),
    )
    if token_count:
        _get_generator(model).fill_tokens(request)
    return request.tokens[:, request.prompt_length :].copy()


class _Request(NamedTuple):
    """The arguments of one call. `tokens` has the prompt, followed by a column for each token to generate."""

    tokens: np.ndarray
    prompt_length: int
    sampler: Sampler
    temperature: Tensor
    seed: Tensor


class _Generator:
    """Generates from one model, and keeps its programs until it is mutated."""

    def __init__(self, model: LayerLike) -> None:
        self._model = model
        tracer = Tracer([model], seed=0, seed_layers=False)
        # The mutation check does not follow a library's method to its instance.
        roots = {"model": model, "instance": model.__self__ if isinstance(model, MethodType) else None}
        self._compiler = Compiler(tracer, TraceCache(roots), EngineOptions())

    def fill_tokens(self, request: _Request) -> None:
        """Writes the columns of `request.tokens` after the prompt."""
        trace_cache = self._compiler.trace_cache
        trace_cache.invalidate_if_mutated()
        valid_length, cause = self._compiler.xla_status.retry_without_xla(lambda: self._run_loop(request))
        if cause is None:
            return
        # Recomputation raises the model's own error, if it has one, before anything is logged.
        self._recompute_token(request, valid_length)
        if cause not in trace_cache.logged_topics:
            trace_cache.logged_topics.add(cause)
            logger.warning(
                "generate_tokens calls the model on the whole sequence for each token, because %s.", cause
            )
        for position in range(valid_length + 1, request.tokens.shape[1]):
            self._recompute_token(request, position)

    def _run_loop(self, request: _Request) -> tuple[int, str | None]:
        """Returns the number of valid columns in `request.tokens`, and why it is not all, if it is not."""
        tokens, prompt_length, sampler, temperature, seed = request
        length = tokens.shape[1]
        max_length = max(_MIN_CACHE_LENGTH, 1 << (length - 1).bit_length())
        rows = np.pad(tokens.T, [(0, max_length - length), (0, 0)])
        inputs = list(map(tf.constant, (rows, prompt_length, length, temperature, seed)))
        specs = tuple(map(tf.TensorSpec.from_tensor, inputs))
        has_long_prompt = prompt_length > 2 * PROMPT_CHUNK_LENGTH
        program = self._compiler.get_program(
            (specs, sampler, has_long_prompt), lambda: self._create_program(request, specs, has_long_prompt)
        )
        if isinstance(program, str):
            return prompt_length, program
        try:
            rows, position_count, check_status = (y.numpy() for y in program.call(*inputs))
        except StepFailedError as error:
            return prompt_length, f"a check failed in the compiled loop: {error}"
        tokens[:] = rows[:length].T
        if check_status[0]:
            failure = program.check_registry.describe_status(check_status.tolist())
            return max(prompt_length, position_count), f"a check failed in the compiled loop: {failure}"
        return length, None

    def _create_program(
        self, request: _Request, specs: tuple[tf.TensorSpec, ...], has_long_prompt: bool
    ) -> CheckedCall | str:
        """Returns the compiled loop, or else a clause that says why the model cannot be cached."""
        compiler = self._compiler
        prompt = request.tokens[:, : request.prompt_length]
        try:
            trace_forward_pass(self._model, prompt, compiler, len(prompt))  # `build` may need static shapes
            spec = tf.TensorSpec([len(prompt), None], prompt.dtype)
            trace = trace_model(compiler.tracer, self._compute_logits, spec)
            loop = DecodingLoop(trace, request.sampler, has_long_prompt)
            return create_checked_call(compiler, lambda *inputs: loop(*inputs), specs)
        except UncacheableError as error:
            return str(error)
        except Exception as error:  # if the model is at fault, recomputation raises it again
            details = " ".join(str(error).split())
            return f"it cannot be traced for sequences of unknown length ({type(error).__name__}: {details})"

    def _recompute_token(self, request: _Request, position: int) -> None:
        tokens, _, sampler, temperature, seed = request
        last_logits = self._compute_logits(tf.constant(tokens[:, :position]))[:, -1]
        tokens[:, position] = sampler.select_tokens(last_logits, temperature, seed, tf.constant(position))

    def _compute_logits(self, tokens: Tensor) -> Tensor:
        output = calling.call_layer(self._model, tokens, False)
        is_float = isinstance(output, Tensor) and output.dtype.is_floating
        if not (is_float and output.shape.is_compatible_with([tokens.shape[0], None, None])):
            received = (
                f"{output.dtype.name} of shape {output.shape}" if tf.is_tensor(output) else type(output)
            )
            raise ValueError(
                "`model` must return float logits of shape (batch, length, vocabulary). "
                f"Received: {received}, for tokens of shape {tokens.shape}."
            )
        return tf.cast(output, get_accumulation_dtype(output.dtype))


def _get_generator(model: LayerLike) -> _Generator:
    """Returns the generator of `model`, and releases those of the least recently used models."""
    # Each attribute access creates another method object.
    key = (id(model.__self__), id(model.__func__)) if isinstance(model, MethodType) else (id(model),)
    with _generators_lock:
        generator = _generators.pop(key, None) or _Generator(model)
        _generators[key] = generator
        if len(_generators) > _MAX_CACHED_MODELS:
            _generators.popitem(last=False)
    return generator


def _validate_prompt(prompt: ArrayLike) -> np.ndarray:
    array = np.asarray(prompt)
    if array.ndim != 2 or not array.size:
        raise ValueError(
            "`prompt` must have shape (batch, prompt_length), with at least one token. "
            f"Received: prompt.shape={array.shape}. For a single sequence, pass [prompt]."
        )
    if array.dtype.kind not in "iu":
        raise TypeError(f"`prompt` must contain integers. Received: prompt.dtype={array.dtype}.")
    if array.dtype == np.int64 and not isinstance(prompt, list | tuple):
        return array
    tokens = array.astype(np.int32)
    if np.any(tokens != array):
        raise ValueError(f"`prompt` must fit in int32. Received tokens from {array.min()} to {array.max()}.")
    return tokens
