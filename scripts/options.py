"""The flags of each command. Each command has its own `FlagValues`, so no global flag is defined."""

import math
import textwrap
from collections.abc import Callable, Sequence

from absl import flags

from fusetape.scripts.builder_flags import BuilderFlag
from fusetape.scripts.command_line import HELP_WIDTH
from fusetape.scripts.flag_definer import (
    FlagDefiner,
    define_process_flags,
    define_seed_flag,
    define_training_flags,
)
from fusetape.scripts.model_builder import ModelBuilder

COMMANDS = {
    "train": "Trains a dense network or your --model on a table or images, and writes a run directory.",
    "evaluate": "Evaluates a run's model on labelled data.",
    "predict": "Writes a run's prediction for each row of a file.",
    "export": "Exports a run's model as a SavedModel or a TFLite file.",
}
MAX_UNITS = 65_536
MAX_TRIALS = 1000
# The flags whose defaults for images and other arrays differ from their defaults for tables.
ARRAY_DEFAULTS = {"hidden": "256,128", "dropout": "0.2", "learning_rate": "0.002", "epochs": 30}
# The defaults that regularize the built-in network on a table. An unset --l1 penalizes the first layer.
TABLE_DEFAULTS = {"l1": None, "weight_decay": "0.2"}

_DATA_HELP = (
    "A CSV, TSV, Excel or Parquet table, optionally compressed; an .npz file; or a directory of IDX files."
)
_SEARCH_HELP = (
    "Several values, as in --dropout=0,0.2, start a hyperparameter search. This applies to --activation, "
    "--batch_size, --dropout, --l1, --l2, --learning_rate, --optimizer, --schedule, --weight_decay, and the "
    "arguments of --model. Separate the alternatives of a list with slashes, as in --hidden=64/128,64."
)


class _BuilderParser(flags.ArgumentParser):  # type: ignore[type-arg]
    """Parses --model as the builder that was imported for it before the flags were defined."""

    def __init__(self, builder: ModelBuilder | None) -> None:
        self._builder = builder

    def parse(self, argument: str) -> ModelBuilder:
        if self._builder is None:
            raise ValueError("The builder has not been imported.")
        return self._builder


def define_flags(command: str, builder: ModelBuilder | None = None) -> flags.FlagValues:
    """Returns the unparsed flags of `command`, in the order in which --help lists them.

    Args:
        command: A key of `COMMANDS`.
        builder: The function that --model names. Its parameters replace the built-in network's flags.
    """
    definer = FlagDefiner()
    flag_values = definer.flag_values
    model_help = "The --model that the run was trained with, if any."
    if command == "train":
        model_help = "file.py:function or package.module:function, which builds a model from its output size."
        definer.add_string("data", None, f"{_DATA_HELP} Defaults to 1,797 handwritten digits.")
        definer.add_string("target", None, "The column to predict, for a table.")
        definer.add_string("out", "run", "The run directory to write.")
        _define_column_flags(definer)
        if builder is None:
            _define_network_flags(definer)
        _define_ensemble_flags(definer)
        _define_optimizer_flags(definer)
        _define_validation_flags(definer)
        define_seed_flag(definer)
        define_training_flags(definer)
    else:
        definer.add_string("run", "run", "The run directory that train wrote.")
    flags.DEFINE(_BuilderParser(builder), "model", None, model_help, flag_values, flags.ArgumentSerializer())
    if command in ("evaluate", "predict"):
        definer.add_string("data", None, _DATA_HELP, required=True)
    if command == "predict":
        definer.add_string("out", "predictions.csv", "The CSV file to write.")
        definer.add_bool("overwrite", False, "Overwrites --out even if predict did not write it.")
        definer.add_bool("probabilities", False, "Also writes the probability of every class.")
    if command == "export":
        definer.add_string("out", "model.tflite", "A .tflite file, or a directory for a SavedModel.")
    else:
        _define_parsing_flags(definer)
    define_process_flags(definer)
    if command == "train" and builder is not None:
        builder.define_flags(flag_values)
    return flag_values


def get_array_defaults(flag_values: flags.FlagValues) -> dict[str, object]:
    """Returns the entries of `ARRAY_DEFAULTS`, except for the network's flags that --model replaces."""
    return {
        name: default
        for name, default in ARRAY_DEFAULTS.items()
        if name in flag_values and not isinstance(flag_values[name], BuilderFlag)
    }


def format_training_notes(flag_values: flags.FlagValues) -> str:
    """Returns the text that follows the flags in the output of `fusetape train --help`."""
    defaults = " ".join(f"--{name}={default}" for name, default in get_array_defaults(flag_values).items())
    return f"{textwrap.fill(_SEARCH_HELP, HELP_WIDTH)}\n\nImages and other arrays default to {defaults}."


def parse_hidden_widths(hidden: list[str]) -> list[tuple[int, ...]]:
    """Returns the layer widths of each alternative in a validated --hidden."""
    return [tuple(map(int, widths)) for widths in _split_hidden_alternatives(hidden)]


def _split_hidden_alternatives(hidden: list[str]) -> list[list[str]]:
    """Regroups --hidden, which absl has split at commas, by slashes. An empty alternative has no layers."""
    alternatives = ",".join(hidden).split("/")
    return [alternative.split(",") if alternative else [] for alternative in alternatives]


def _define_parsing_flags(definer: FlagDefiner) -> None:
    definer.add_enum("decimal", None, ["point", "comma"], "The decimal separator, if it is ambiguous.")
    definer.add_enum("dates", None, ["dmy", "mdy", "ymd"], "The field order of dates, if it is ambiguous.")
    definer.add_bool("header", None, "--noheader reads a table with no header, as column_1, column_2, ...")
    definer.add_list("missing", None, "The strings that mean a missing value, instead of NA, null, etc.")
    definer.add_string(
        "encoding",
        None,
        "The encoding of a text table, such as cp1252. Required unless it is UTF-8, UTF-16 or UTF-32.",
    )
    definer.add_string("sheet", None, "The worksheet to read, if several have the required columns.")


def _define_column_flags(definer: FlagDefiner) -> None:
    tasks = ["auto", "classification", "regression"]
    definer.add_enum("task", "auto", tasks, "auto infers the task from the target column.")
    definer.add_list("ignore", [], "Columns to exclude from the inputs.")
    definer.add_list("categorical", [], "Columns to parse as categories, overriding type inference.")
    definer.add_list("numeric", [], "Columns to parse as numbers, even if they would be inferred as IDs.")


def _define_network_flags(definer: FlagDefiner) -> None:
    definer.add_list("hidden", ["128", "128"], "The width of each hidden layer. Empty for a linear model.")
    definer.add_hyperparameter("activation", "relu", str, "The activation of the hidden layers.")
    definer.add_hyperparameter("dropout", "0.1", float, "The dropout rate after each hidden layer.")
    definer.add_hyperparameter(
        "l1",
        "0",
        float,
        "The L1 regularization factor of the kernels. Unless it is given, a table's first hidden layer has "
        "a factor that depends on the row count.",
    )
    definer.add_hyperparameter("l2", "0", float, "The L2 regularization factor of the kernels.")
    policies = ["float32", "float64", "mixed_bfloat16", "mixed_float16"]
    definer.add_enum("precision", "float32", policies, "The dtype policy.")

    message = f"Each width must be an integer from 1 to {MAX_UNITS}, as in --hidden=256,128."
    flags.register_validator("hidden", _has_valid_widths, message, definer.flag_values)
    _require_fractions(definer, "dropout")
    _require_non_negative(definer, "l1", "l2")


def _define_ensemble_flags(definer: FlagDefiner) -> None:
    definer.add_integer(
        "bins",
        None,
        "Quantile bins per numeric column. The default is at most 48, and depends on the table's size.",
        minimum=0,
        maximum=1024,
    )
    definer.add_integer(
        "members",
        None,
        "The ensemble size. The default is at most 6 for a table, and 1 for arrays or with --model.",
        minimum=1,
        maximum=MAX_TRIALS,
    )


def _define_optimizer_flags(definer: FlagDefiner) -> None:
    definer.add_hyperparameter("optimizer", "adam", str, "The name of a Keras optimizer.")
    definer.add_hyperparameter("learning_rate", "0.01", float, "The initial learning rate.")
    definer.add_hyperparameter(
        "schedule",
        "cosine",
        flags.EnumParser(["cosine", "exponential", "constant"]).parse,
        "<cosine|exponential|constant>: The learning rate schedule.",
    )
    definer.add_hyperparameter(
        "weight_decay",
        "0",
        float,
        "Decoupled weight decay. 0 keeps the optimizer's default. The built-in network defaults to "
        f"{TABLE_DEFAULTS['weight_decay']} on a table.",
    )
    definer.add_float("clipnorm", 0.0, "The maximum global norm of the gradients. 0 disables clipping.")
    definer.add_integer(
        "epochs",
        None,
        "The maximum number of epochs. The default is 4 to 50, depending on the row count.",
        minimum=1,
    )
    definer.add_hyperparameter(
        "batch_size",
        None,
        flags.IntegerParser(lower_bound=1).parse,
        "Examples per step. The default is 16 to 512, depending on the row count.",
    )
    _require_non_negative(definer, "weight_decay", "clipnorm")
    _require_range(
        definer, ["learning_rate"], lambda value: 0 < value < math.inf, "finite and greater than 0"
    )


def _define_validation_flags(definer: FlagDefiner) -> None:
    definer.add_float("validation_split", 0.1, "The fraction of rows that early stopping monitors.")
    definer.add_float("test_split", 0.2, "The fraction of rows to test on, unless the data has a test set.")
    definer.add_bool(
        "early_stopping", True, "Stops when --monitor no longer improves, and restores the best weights."
    )
    definer.add_integer("patience", 15, "Epochs without improvement before early stopping.", minimum=1)
    definer.add_enum(
        "monitor", None, ["loss", "accuracy"], "The metric that selects the best epoch and the best trial."
    )
    definer.add_integer(
        "trials",
        None,
        "The number of random search trials over the learning rate, dropout rate and weight decay.",
        minimum=1,
    )
    definer.add_integer(
        "folds", None, "The number of cross-validation folds of the non-test rows.", minimum=2
    )
    _require_fractions(definer, "validation_split", "test_split")


def _require_fractions(definer: FlagDefiner, *names: str) -> None:
    _require_range(definer, names, lambda value: 0 <= value < 1, "at least 0 and less than 1")


def _require_non_negative(definer: FlagDefiner, *names: str) -> None:
    _require_range(definer, names, lambda value: 0 <= value < math.inf, "finite and at least 0")


def _require_range(
    definer: FlagDefiner, names: Sequence[str], is_in_range: Callable[[float], bool], description: str
) -> None:
    def is_valid(value: float | list[float] | None) -> bool:
        if value is None:
            return True
        if isinstance(value, list):
            return all(map(is_in_range, value))
        return is_in_range(value)

    for name in names:
        flags.register_validator(name, is_valid, f"It must be {description}.", definer.flag_values)


def _has_valid_widths(hidden: list[str]) -> bool:
    widths = [width for alternative in _split_hidden_alternatives(hidden) for width in alternative]
    return all(width.isdecimal() and 0 < int(width) <= MAX_UNITS for width in widths)
