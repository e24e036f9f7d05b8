"""The entry point of the `fusetape` command. TensorFlow is imported only after the flags are validated."""

import importlib
import sys
from collections.abc import Sequence

from absl import flags

from fusetape.scripts import flag_files, options
from fusetape.scripts.command_line import Application, run_application
from fusetape.scripts.model_builder import import_builder


class _FusetapeApplication(Application):
    name = "fusetape"
    commands = options.COMMANDS
    silences_tensorflow = True

    def define_flags(self, command: str, arguments: Sequence[str]) -> flags.FlagValues:
        builder_spec = flag_files.find_builder_spec(arguments)
        if builder_spec is None:
            return options.define_flags(command)
        self.runs_user_code = True
        return options.define_flags(command, import_builder(builder_spec))

    def run_command(self, command: str, flag_values: flags.FlagValues) -> None:
        importlib.import_module(f"fusetape.scripts.commands.{command}").run_command(flag_values)

    def format_help(self, command: str, flag_values: flags.FlagValues) -> str:
        text = super().format_help(command, flag_values)
        if command == "train":
            text += "\n\n" + options.format_training_notes(flag_values)
        return text


def main() -> None:
    """Runs `fusetape COMMAND --flags`, and exits with its status."""
    sys.exit(run_command(sys.argv[1:], owns_process=True))


def run_command(arguments: Sequence[str], owns_process: bool = False) -> int:
    """Runs a command of `fusetape`. The arguments and the result are as for `run_application`."""
    return run_application(_FusetapeApplication(), arguments, owns_process)
