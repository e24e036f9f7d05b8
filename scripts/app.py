"""`run_app`: the commands, flags and run directory of `fusetape`, for a user's own script."""

import contextlib
import itertools
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, NoReturn

from absl import flags

from fusetape.scripts import flag_files
from fusetape.scripts.command_line import HELP_ARGUMENTS, Application, run_application
from fusetape.scripts.commands import experiment as experiment_commands
from fusetape.scripts.experiment import DEFAULT_REPORT_INTERVAL, Experiment
from fusetape.scripts.flag_definer import (
    FlagDefiner,
    define_process_flags,
    define_seed_flag,
    define_training_flags,
)
from fusetape.scripts.run_directory import RunDirectory

_COMMANDS = {
    "train": "Trains the model or resumes its training, and writes a run directory. The default command.",
    "evaluate": "Evaluates a run's model.",
    "predict": "Computes the outputs of a run's model.",
    "export": "Exports a run's model as a SavedModel or a TFLite file.",
}
# The global flags of these packages are accepted, but are neither listed nor stored.
_LIBRARY_PACKAGES = frozenset({"absl", "keras", "tensorboard", "tensorflow", "tf_keras"})


def run_app(build_experiment: Callable[[], Experiment], **flag_defaults: Any) -> NoReturn:
    """Runs the command in `sys.argv` (train, evaluate, predict or export), and exits with its status.

    The script's own absl flags are parsed together with the standard ones, which this call adds to
    `absl.flags.FLAGS`. A run stores both, and the commands other than train start from the stored values.

    Args:
        build_experiment: Returns the `Experiment`. It is called once, after the flags are parsed and the
            global random seeds are set, in the scope of the --distribute strategy.
        **flag_defaults: Defaults for the standard flags of train, such as `epochs=10` or `out="runs/gan"`.

    Raises:
        TypeError: `build_experiment` is not callable, or a keyword is not a standard flag.
    """
    application = ScriptApplication(build_experiment, Path(sys.argv[0]).name, flag_defaults)
    sys.exit(application.run(sys.argv[1:], owns_process=True))


class ScriptApplication(Application):
    """The commands of one script. `name` is its file name, and the other arguments are as for `run_app`."""

    commands = _COMMANDS
    runs_user_code = True

    def __init__(
        self,
        build_experiment: Callable[[], Experiment],
        name: str,
        flag_defaults: Mapping[str, Any] = MappingProxyType({}),
    ) -> None:
        if not callable(build_experiment):
            raise TypeError(f"`build_experiment` must be a function. Received: {build_experiment!r}.")
        standard_names = list(_define_standard_flags("train", {}))
        if unknown_names := sorted(flag_defaults.keys() - standard_names):
            raise TypeError(
                f"run_app has no standard flag {unknown_names[0]!r}. Define it with absl.flags, or pass "
                f"one of {', '.join(standard_names)}."
            )
        self.name = name
        self._build_experiment = build_experiment
        self._flag_defaults = flag_defaults
        self._global_flag_scope = contextlib.ExitStack()

    def run(self, arguments: Sequence[str], owns_process: bool = False) -> int:
        """As `run_application`, with train as the default. The standard flags exist until it returns."""
        if not arguments or arguments[0].startswith("-"):
            if HELP_ARGUMENTS.intersection(arguments):
                print(self.format_usage(), end="\n\n")
            arguments = ["train", *arguments]
        with self._global_flag_scope:
            return run_application(self, arguments, owns_process)

    def define_flags(self, command: str, arguments: Sequence[str]) -> flags.FlagValues:
        # The flags of all commands are checked, so that a conflict does not first appear after training.
        for name in itertools.chain(*(_define_standard_flags(other, {}) for other in _COMMANDS)):
            if name in flags.FLAGS:
                raise ValueError(
                    f"{self.name} defines --{name}, which is a standard flag. Rename it, or remove the "
                    "definition: `flags.FLAGS` has the standard flags, and run_app accepts their defaults."
                )
        script_flags = _list_script_flags()
        flag_values = _define_standard_flags(command, self._flag_defaults)
        for name in flag_values:
            flags.FLAGS[name] = flag_values[name]
            self._global_flag_scope.callback(delattr, flags.FLAGS, name)
        for flag in script_flags:
            flag_values[flag.name] = flag
        return flag_values

    def parse_flags(self, command: str, arguments: Sequence[str], flag_values: flags.FlagValues) -> None:
        if command != "train":
            run_path = str(flag_files.peek_flag(arguments, "run") or flag_values["run"].default)
            arguments = [*_read_stored_arguments(RunDirectory(run_path), arguments, flag_values), *arguments]
        super().parse_flags(command, arguments, flags.FLAGS)  # which shares its flags with `flag_values`
        flag_values.mark_as_parsed()
        _resolve_run_length(flag_values)

    def run_command(self, command: str, flag_values: flags.FlagValues) -> None:
        experiment_commands.run_command(command, flag_values, self._build_experiment, self.name)


def _define_standard_flags(command: str, flag_defaults: Mapping[str, Any]) -> flags.FlagValues:
    definer = FlagDefiner()
    run_path = flag_defaults.get("out", "run")
    if command == "train":
        definer.add_string("out", run_path, "The run directory to write.")
    else:
        definer.add_string(
            "run", run_path, "The run directory, whose flags are the defaults of this command."
        )
    if command == "predict":
        definer.add_string("inputs", None, "A .npy file of inputs, unless the script defines the prediction.")
        definer.add_string("out", "predictions.npy", "The .npy file to write.")
        definer.add_bool("overwrite", False, "Overwrites --out if it exists.")
    if command == "export":
        definer.add_string("out", "model.tflite", "A .tflite file, or a directory for a SavedModel.")

    # Every command builds the experiment, which may read these.
    definer.add_integer("epochs", None, "The total number of epochs. The default is 1.", minimum=1)
    definer.add_integer("steps", None, "The total number of steps, instead of --epochs.", minimum=1)
    report_help = f"With --steps, the steps that count as an epoch. The default is {DEFAULT_REPORT_INTERVAL}."
    definer.add_integer("report_every", None, report_help, minimum=1)
    definer.add_integer("batch_size", None, "Examples per step. The default for arrays is 32.", minimum=1)
    define_seed_flag(definer)
    if command == "train":
        define_training_flags(definer)
    define_process_flags(definer)

    for name, default in flag_defaults.items():
        is_training_output = name in ("out", "overwrite")
        if name in definer.flag_values and (command == "train" or not is_training_output):
            definer.flag_values.set_default(name, default)
    return definer.flag_values


def _list_script_flags() -> list["flags.Flag[Any]"]:
    """Returns the global flags that the script and its modules have defined."""
    library_flag_names: set[str] = set()
    for module_name, module_flags in flags.FLAGS.flags_by_module_dict().items():
        if module_name.partition(".")[0] in _LIBRARY_PACKAGES:
            library_flag_names.update(flag.name for flag in module_flags)
    return [flag for flag in flag_files.list_flags(flags.FLAGS) if flag.name not in library_flag_names]


def _read_stored_arguments(
    run_directory: RunDirectory, arguments: Sequence[str], flag_values: flags.FlagValues
) -> list[str]:
    """Returns the run's values of those flags in `flag_values` that `arguments` does not set."""
    if run_directory.script_name is None or not run_directory.has_training_state:
        raise ValueError(
            f"{run_directory.path} contains no run of a script. Set --run to a directory that train wrote."
        )
    names = set(flag_values) - {"out", *map(flag_files.get_flag_name, arguments)}
    return [line for line in run_directory.read_flag_lines() if flag_files.get_flag_name(line) in names]


def _resolve_run_length(flag_values: flags.FlagValues) -> None:
    """Unsets the script's default of --epochs or --steps if the other is passed, and rejects conflicts."""
    for name, replaced_names in (("epochs", ("steps", "report_every")), ("steps", ("epochs",))):
        for replaced_name in replaced_names:
            if flag_values[name].present and not flag_values[replaced_name].present:
                flag_values[replaced_name].value = None
    if flag_values.steps is not None and flag_values.epochs is not None:
        raise flags.Error("Pass either --epochs or --steps, not both.")
    if flag_values.steps is None and flag_values.report_every is not None:
        raise flags.Error("--report_every requires --steps.")
