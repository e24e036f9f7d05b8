"""The train, evaluate, predict and export commands of a script that calls `run_app`."""

import json
import os
import tempfile
import tokenize
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from absl.flags import FlagValues

from fusetape import layers, loops
from fusetape.kernels.types import Nest
from fusetape.layers.core import inputs
from fusetape.layers.saving.archive import write_atomically
from fusetape.loops import plots
from fusetape.loops.checkpoints import dry_run
from fusetape.loops.data import checks
from fusetape.loops.data.sample_feed import is_sampled
from fusetape.loops.data.stream_feed import is_stream
from fusetape.loops.engine.casting import uses_float64
from fusetape.loops.runner import History
from fusetape.scripts import flag_files, run_format, weight_files
from fusetape.scripts.experiment import Experiment
from fusetape.scripts.global_seed import set_global_seed
from fusetape.scripts.output_files import write_text
from fusetape.scripts.report.scores import format_metrics
from fusetape.scripts.run_directory import RunDirectory
from fusetape.scripts.training.job import TrainingJob, enter_strategy_scope, run_training


def run_command(
    command: str, flags: FlagValues, build_experiment: Callable[[], Experiment], script_name: str
) -> None:
    """Runs `command` on the experiment. The commands other than train first load the weights in --run."""
    job = _ExperimentJob(flags, build_experiment, script_name)
    if command == "train":
        run_training(flags, job)
        return
    job.build(strategy=None)
    job.load_weights(RunDirectory(flags.run))
    if command == "evaluate":
        _evaluate_model(job.experiment)
    elif command == "export":
        _export_model(job.experiment, os.path.expanduser(flags.out))
    elif job.experiment.predict is not None:
        job.experiment.predict()
    else:
        _write_predictions(job.experiment, flags)


class _ExperimentJob(TrainingJob):
    """Trains the `Experiment` of a script.

    Attributes:
        experiment: The experiment, after `build`.
    """

    def __init__(
        self, flags: FlagValues, build_experiment: Callable[[], Experiment], script_name: str
    ) -> None:
        self._flags = flags
        self._build_experiment = build_experiment
        self._script_name = script_name

    def serialize_flags(self) -> str:
        return flag_files.serialize_script_flags(self._flags, self._script_name)

    def is_changeable(self, name: str) -> bool:
        # A checksum identifies a run of `fusetape train`. The seed of a resumed run is the checkpoint's.
        return name not in (flag_files.CHECKSUM_KEY, "seed")

    def build(self, strategy: tf.distribute.Strategy | None) -> None:
        set_global_seed(self._flags.seed)
        with enter_strategy_scope(strategy):
            self.experiment = self._build_experiment()
            if not isinstance(self.experiment, Experiment):
                raise TypeError(
                    f"`build_experiment` must return an Experiment. Received: {self.experiment!r}."
                )
            self._train_function = self.experiment.create_train_function(self._flags.seed)

    def train(self, checkpoint_dir: Path, tensorboard_dir: Path | None) -> None:
        callbacks = list(self.experiment.callbacks)
        if tensorboard_dir is not None:
            callbacks.append(loops.TensorBoard(tensorboard_dir))
        self._history = self._run_steps(
            checkpoint_dir=checkpoint_dir, callbacks=callbacks, allow_changes=self._flags.allow_changes
        )
        # Every worker runs these, since they may contain collective ops.
        if self.experiment.finish is not None:
            self.experiment.finish()
        self._test_metrics = _compute_metrics(self.experiment)

    def write_results(self, run_directory: RunDirectory) -> None:
        state = [*self.experiment.state, self._find_other_variables()]
        content = {run_format.WEIGHT_PATHS: weight_files.list_weight_paths(state)}
        weight_files.write_weights(run_directory.weights_path, state, content)
        if plots.get_curve_names(self._history):
            with write_atomically(run_directory.report_path) as temporary_path:
                figure = loops.plot_history(self._history)
                figure.savefig(temporary_path, format="png")
        # The metrics are written last, since their presence marks the run as finished.
        metrics = {run_format.HISTORY: self._history, run_format.TEST: self._test_metrics}
        write_text(run_directory.metrics_path, json.dumps(metrics, indent=1, default=_convert_to_json))

    def print_results(self, metrics: dict[str, Any]) -> None:
        if metrics[run_format.TEST]:
            print(f"Test: {format_metrics(metrics[run_format.TEST])}")

    def load_weights(self, run_directory: RunDirectory) -> None:
        """Loads the final weights of a finished run, or else those of its latest checkpoint."""
        # Only a trace of the step creates the variables of every kind of module.
        with tempfile.TemporaryDirectory() as empty_directory, dry_run.stop_after_checks():
            self._run_steps(checkpoint_dir=empty_directory, verbose=0)
        other_variables = self._find_other_variables()
        if run_directory.is_finished:
            state = [*self.experiment.state, other_variables]
            path = run_directory.weights_path
            manifest, arrays = weight_files.read_weights(path)
            arrays = weight_files.sort_arrays(state, arrays, manifest.get(run_format.WEIGHT_PATHS, []), path)
            weight_files.assign_weights(state, arrays, path)
        elif other_variables:
            raise ValueError(
                f"The run is not finished, and its checkpoint cannot restore {next(iter(other_variables))}, "
                "which is not in the `state` of the Experiment. Finish the training first."
            )
        else:
            step_count = loops.restore_weights(self.experiment.state, run_directory.checkpoint_dir)
            print(f"The run is not finished. Using its weights after {step_count:,} steps.")

    def _find_other_variables(self) -> dict[str, Any]:
        return weight_files.find_other_variables(self.experiment.step, self.experiment.state)

    def _run_steps(self, **run_options: Any) -> History:
        flags = self._flags
        batch_size = flags.batch_size
        # A script with a default --batch_size batches its own Dataset or Sample. Otherwise the flag would
        # have no effect on them, so the loop must reject it.
        if flags["batch_size"].default is not None and not _has_arrays(self.experiment):
            batch_size = None
        return self._train_function(
            epochs=flags.epochs,
            steps=flags.steps,
            report_every=flags.report_every,
            batch_size=batch_size,
            **run_options,
        )


def _has_arrays(experiment: Experiment) -> bool:
    return not (is_stream(experiment.data) or is_sampled(experiment.data))


def _convert_to_json(value: object) -> Any:
    return np.asarray(value).tolist()


def _compute_metrics(experiment: Experiment) -> dict[str, Any]:
    """Returns the result of `experiment.evaluate` as JSON. As for a step, a single value is the loss."""
    if experiment.evaluate is None:
        return {}
    metrics = experiment.evaluate()
    if not isinstance(metrics, Mapping):
        metrics = {} if metrics is None else {"loss": metrics}
    return {str(name): _convert_to_json(value) for name, value in metrics.items()}


def _evaluate_model(experiment: Experiment) -> None:
    if experiment.evaluate is None:
        raise ValueError("The experiment has nothing to evaluate. Pass `evaluate` to its Experiment.")
    print(format_metrics(_compute_metrics(experiment)))


def _export_model(experiment: Experiment, path: str) -> None:
    layers.export(experiment.model, path, _choose_input_spec(experiment))
    print(f"Wrote {path}.")


def _choose_input_spec(experiment: Experiment) -> Nest:
    """Returns the input of the exported model, or None for the spec that a fusetape layer has recorded."""
    if experiment.input_spec is not None or isinstance(experiment.model, layers.Layer):
        return experiment.input_spec
    if not _has_arrays(experiment):
        raise ValueError("export needs the shape of the model's input. Pass `input_spec` to the Experiment.")
    keeps_float64 = uses_float64(experiment.state)

    def create_spec(array: np.ndarray) -> tf.TensorSpec:
        is_cast = array.dtype == np.float64 and not keeps_float64  # as in training
        return tf.TensorSpec([None, *array.shape[1:]], tf.float32 if is_cast else array.dtype)

    return inputs.map_arrays(create_spec, checks.to_arrays(experiment.get_inputs()))


def _write_predictions(experiment: Experiment, flags: FlagValues) -> None:
    if flags.inputs is None:
        raise ValueError(
            "predict needs --inputs, a .npy file, unless the Experiment has a `predict` function."
        )
    input_path = Path(flags.inputs).expanduser()
    output_path = Path(flags.out).expanduser()
    if output_path.suffix != ".npy":
        raise ValueError(f"predict writes only .npy files. Received: --out={output_path}.")
    if output_path.exists() and (not flags.overwrite or output_path.samefile(input_path)):
        raise ValueError(
            f"The predictions would overwrite {output_path}. Choose another --out, or pass --overwrite."
        )
    try:
        input_array = np.lib.format.open_memmap(input_path, "r")
    except (ValueError, EOFError, tokenize.TokenError) as error:
        raise ValueError(f"{input_path} is damaged, or is not a .npy file of numbers: {error}") from None
    outputs = loops.Predictor(experiment.model)(input_array)
    if not isinstance(outputs, np.ndarray):
        raise ValueError("The model has several outputs. Pass a `predict` function to the Experiment.")
    with write_atomically(output_path) as temporary_path, temporary_path.open("wb") as file:
        np.save(file, outputs)
    print(f"Wrote {len(outputs):,} predictions to {output_path}.")
