"""A Trainer's training step and test step, as its loops trace them."""

import contextlib

import tensorflow as tf
from tensorflow import Tensor

from fusetape.kernels import context
from fusetape.kernels.types import Nest
from fusetape.kernels.xla.tracing import is_in_xla, is_reachable
from fusetape.layers.core import calling
from fusetape.layers.core.layer import collect_penalties
from fusetape.loops.engine.output_info import OutputInfo
from fusetape.loops.trainer import hyperparameters
from fusetape.loops.trainer.loss_adapter import MetricInputs
from fusetape.loops.trainer.metrics import MetricCollection
from fusetape.loops.trainer.multi_output_loss import LossResult, MultiOutputLoss, StepLogs
from fusetape.loops.trainer.updater import Updater


class TrainerSteps:
    """The steps of one model. `bind_outputs` must be called before one is traced.

    Args:
        updater: Holds the model and the optimizer.
        loss: The loss of all outputs.
        metrics: The metrics of all outputs.
    """

    def __init__(self, updater: Updater, loss: MultiOutputLoss, metrics: MetricCollection) -> None:
        self.loss = loss
        self.metrics = metrics
        self._model = updater.model
        self._updater = updater
        self._output_spec: Nest = None

    def bind_outputs(self, output_info: OutputInfo) -> None:
        """Records the structure of the model's outputs, and assigns the metrics to them."""
        self._output_spec = output_info.output_spec
        self.metrics.bind_outputs(output_info.output_spec)

    def train_step(self, x: Nest, y: Nest, sample_weight: Nest) -> StepLogs:
        """Updates the weights and the metrics on one batch, and returns its logs."""
        with self._capture_hyperparameters():
            with tf.GradientTape() as tape:
                result = self.compute_loss(x, y, sample_weight, training=True)
                scaled_loss = self._updater.scale_loss(result.total)
            self._updater.apply_gradients(self._updater.compute_gradients(tape, scaled_loss))
        return result.logs | self._update_metrics(result.metric_inputs, sample_weight)

    def test_step(self, x: Nest, y: Nest, sample_weight: Nest) -> StepLogs:
        """Updates the metrics on one batch, and returns its logs."""
        with self._capture_hyperparameters():
            result = self.compute_loss(x, y, sample_weight, training=False)
        return result.logs | self._update_metrics(result.metric_inputs, sample_weight)

    def compute_loss(self, x: Nest, y: Nest, sample_weight: Nest, training: bool) -> LossResult:
        """Runs the model, and returns the loss including the regularization penalties."""
        added_losses: list[Tensor] = []
        with context.override_context(training=training, penalties=added_losses, dense_outputs={}):
            outputs = calling.call_layer(self._model, x, training)
            loss, logs, metric_inputs = self.loss(y, outputs, sample_weight)
        if not all(map(is_reachable, added_losses)):
            raise ValueError(
                "A layer adds a loss inside a tf.function, tf.cond or loop of the model, where the training "
                "step cannot reach it. Remove the tf.function: the whole step is compiled anyway."
            )
        penalty = sum(tf.cast(tf.reduce_sum(term), loss.dtype) for term in collect_penalties(self._model))
        return LossResult(loss + penalty, logs | {"loss": logs["loss"] + penalty}, metric_inputs)

    def _update_metrics(self, metric_inputs: dict[int, MetricInputs], sample_weight: Nest) -> StepLogs:
        weights_by_output = self.loss.index_by_output(sample_weight, self._output_spec, "sample_weight")
        return self.metrics.update_metrics(metric_inputs, weights_by_output)

    def _capture_hyperparameters(self) -> contextlib.AbstractContextManager[object]:
        if not is_in_xla():
            return contextlib.nullcontext()
        return hyperparameters.capture_hyperparameters(self._model, self._updater.optimizer)
