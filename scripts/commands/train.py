"""The `fusetape train` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from absl.flags import FlagValues

from fusetape.scripts import flag_files, options, run_format
from fusetape.scripts.builder_flags import list_builder_flags
from fusetape.scripts.preprocessing.pipeline import prepare_data
from fusetape.scripts.preprocessing.versions import VERSION, get_run_features
from fusetape.scripts.readers.source import compute_checksum, get_data_path, is_array_path, read_pipe
from fusetape.scripts.report.scores import format_evaluation
from fusetape.scripts.run_directory import RunDirectory
from fusetape.scripts.training.hyperparameters import Hyperparameters, generate_trials
from fusetape.scripts.training.job import TrainingJob, run_training

if TYPE_CHECKING:
    import tensorflow as tf

    from fusetape.scripts.training.ensemble import EnsembleTrainer

# What --allow_changes covers, besides the arguments of --model. Other data would change the splits, the
# scaling and the category indices that the weights were trained with.
_CHANGEABLE_FLAGS = frozenset(
    {"batch_size", "clipnorm", "dropout", "epochs", "l1", "l2", "learning_rate", "patience", "weight_decay"}
)


def run_command(flags: FlagValues) -> None:
    """Reads --data, trains a new run or resumes the one in --out, and writes the results there."""
    run_training(flags, _DataFileJob(flags))


class _DataFileJob(TrainingJob):
    """Trains the built-in network or --model on --data, after a hyperparameter search if there is one."""

    def __init__(self, flags: FlagValues) -> None:
        self._flags = flags
        run_directory = RunDirectory(flags.out)
        data_path = get_data_path(flags)
        if run_directory.is_output_file(data_path):
            raise ValueError(f"Training would overwrite its --data, {data_path}. Choose another --out.")
        if flags.model is None and not flags.overwrite:
            run_directory.check_builder(None)
        self._piped_content = read_pipe(data_path)
        self._version = VERSION if flags.overwrite else run_directory.version
        run_features = get_run_features(self._version)
        if is_array_path(data_path) or not run_features.has_table_defaults:
            for name, default in options.get_array_defaults(flags).items():
                flags.set_default(name, default)
        elif run_features.regularizes_tables and flags.model is None and flags.hidden:
            for name, default in options.TABLE_DEFAULTS.items():
                flags.set_default(name, default)

        self._trials = generate_trials(flags)
        self._is_search = len(self._trials) > 1 or flags.folds is not None  # --folds validates one trial too
        has_several_members = flags.members is not None and flags.members > 1
        if flags.distribute != "none" and (self._is_search or has_several_members):
            raise ValueError(
                f"--distribute={flags.distribute} trains one model, so it cannot be combined with a "
                "hyperparameter search, --folds or --members."
            )
        self._data_checksum = compute_checksum(data_path, self._piped_content)
        self._ranking: list[dict[str, Any]] | None = None

    def serialize_flags(self) -> str:
        return flag_files.serialize_flags(self._flags, self._data_checksum)

    def is_changeable(self, name: str) -> bool:
        if self._is_search:  # whose checkpoints belong to its trials
            return False
        return name in _CHANGEABLE_FLAGS or name in list_builder_flags(self._flags)

    def build(self, strategy: "tf.distribute.Strategy | None") -> None:
        self._strategy = strategy
        self._data = prepare_data(self._flags, self._piped_content, self._version)
        print("\n".join(self._data.report), flush=True)
        # Importing TensorFlow takes seconds, so errors in the flags and the data are reported first.
        from fusetape.scripts.training.search import HyperparameterSearch

        # The constructors validate the hyperparameters, so they run before anything is written.
        if self._is_search:
            self._search = HyperparameterSearch(self._flags, self._data, self._trials)
        else:
            self._ensemble = self._create_ensemble(self._trials[0])

    def train(self, checkpoint_dir: Path, tensorboard_dir: Path | None) -> None:
        if self._is_search:
            best_trial, self._ranking = self._search.run_trials(checkpoint_dir)
            self._ensemble = self._create_ensemble(best_trial)
        self._model = self._ensemble.train_model(checkpoint_dir, tensorboard_dir)

    def write_results(self, run_directory: RunDirectory) -> None:
        from fusetape.scripts.report.results import write_results

        history = self._ensemble.trainers[0].history
        write_results(run_directory, self._data, self._model, history, self._ranking)

    def print_results(self, metrics: dict[str, Any]) -> None:
        if metrics[run_format.TEST]:
            print(format_evaluation(metrics, "Test: "))

    def _create_ensemble(self, hyperparameters: Hyperparameters) -> "EnsembleTrainer":
        from fusetape.scripts.training.ensemble import EnsembleTrainer, create_members

        members = create_members(self._flags, self._data, hyperparameters)
        return EnsembleTrainer(self._flags, self._data, members, self._strategy)
