"""The compiled loop that reads a prompt and samples the tokens after it."""

from typing import NamedTuple

import tensorflow as tf
from tensorflow import Tensor

from fusetape.kernels.runtime_checks import skip_checks
from fusetape.loops.generation.incremental import Caches, IncrementalModel
from fusetape.loops.generation.sampling import Sampler
from fusetape.loops.generation.tracing import ModelTrace

# A long prompt is read this many positions at a time, and its remainder one at a time.
PROMPT_CHUNK_LENGTH = 16


class DecodingLoop(NamedTuple):
    """A program. The lengths are its arguments, so that one compilation serves all up to a maximum.

    Attributes:
        trace: The model.
        sampler: Selects the tokens.
        has_long_prompt: Whether to include the loop over chunks, which nearly doubles the compile time.
    """

    trace: ModelTrace
    sampler: Sampler
    has_long_prompt: bool

    def __call__(
        self, tokens: Tensor, prompt_length: Tensor, length: Tensor, temperature: Tensor, seed: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Fills `tokens`, of shape (max_length, batch), from row `prompt_length` up to row `length`.

        Returns:
            The tokens, and the number of positions that were evaluated. A failed check ends the loop, and
            only that many rows are then valid.
        """
        model = IncrementalModel(self.trace, tokens.shape[0])

        def run_model(tokens: Tensor, start: Tensor, count: int, caches: Caches) -> tuple[Tensor, Caches]:
            with skip_checks():
                chunk = tf.transpose(tf.gather(tokens, start + tf.range(count)))
            return model.run_positions(chunk, start, caches)

        def read_chunk(start: Tensor, caches: Caches) -> tuple[Tensor, Caches]:
            _, caches = run_model(tokens, start, PROMPT_CHUNK_LENGTH, caches)
            return start + PROMPT_CHUNK_LENGTH, caches

        def add_token(position: Tensor, caches: Caches, tokens: Tensor) -> tuple[Tensor, Caches, Tensor]:
            logits, caches = run_model(tokens, position, 1, caches)
            position += 1
            is_in_prompt = position < prompt_length
            logits = tf.where(is_in_prompt, -tf.ones_like(logits), logits)  # which pass the sampler's checks
            selected = tf.cast(
                self.sampler.select_tokens(logits[:, 0], temperature, seed, position), tokens.dtype
            )
            with skip_checks():
                row = tf.where(is_in_prompt, tf.gather(tokens, position), selected)
                return position, caches, tf.tensor_scatter_nd_update(tokens, [[position]], [row])

        position = tf.constant(0)
        # A trace that is never run provides the shapes of the caches.
        first_step = tf.function(lambda: run_model(tokens, position, 1, [])[1], autograph=False)
        cache_templates = first_step.get_concrete_function().structured_outputs
        caches = tf.nest.map_structure(lambda x: tf.zeros(x.shape, x.dtype), cache_templates)
        if self.has_long_prompt:
            position, caches = tf.while_loop(
                lambda start, _: start + PROMPT_CHUNK_LENGTH < prompt_length, read_chunk, (position, caches)
            )
        position, _, tokens = tf.while_loop(
            lambda position, *_: position + 1 < length, add_token, (position, caches, tokens)
        )
        return tokens, position
