"""Defines flags, among them those that `fusetape` and users' scripts have in common."""

from collections.abc import Callable

from absl import flags


class _ValueListParser(flags.ArgumentParser):  # type: ignore[type-arg]
    """Parses comma-separated values, each with `parse_value`."""

    def __init__(self, parse_value: Callable[[str], object]) -> None:
        self._parse_value = parse_value

    def parse(self, argument: str) -> list[object]:
        return [self._parse_value(text.strip()) for text in argument.split(",")]


class FlagDefiner:
    """Defines flags in a new `FlagValues`, so that no global flag is defined."""

    def __init__(self) -> None:
        self.flag_values = flags.FlagValues()
        self.flag_values.set_gnu_getopt(True)

    def add_string(self, name: str, default: str | None, help: str, required: bool = False) -> None:
        flags.DEFINE_string(name, default, help, flag_values=self.flag_values, required=required)

    def add_bool(self, name: str, default: bool | None, help: str) -> None:
        flags.DEFINE_bool(name, default, help, flag_values=self.flag_values)

    def add_float(self, name: str, default: float, help: str) -> None:
        flags.DEFINE_float(name, default, help, flag_values=self.flag_values)

    def add_integer(
        self, name: str, default: int | None, help: str, minimum: int, maximum: int | None = None
    ) -> None:
        flags.DEFINE_integer(name, default, help, minimum, maximum, flag_values=self.flag_values)

    def add_enum(self, name: str, default: str | None, choices: list[str], help: str) -> None:
        flags.DEFINE_enum(name, default, choices, help, flag_values=self.flag_values)

    def add_list(self, name: str, default: list[str] | None, help: str) -> None:
        flags.DEFINE_list(name, default, help, flag_values=self.flag_values)

    def add_hyperparameter(
        self, name: str, default: str | None, parse_value: Callable[[str], object], help: str
    ) -> None:
        """Defines a flag whose value is a list of alternatives to search over."""
        parser = _ValueListParser(parse_value)
        flags.DEFINE(parser, name, default, help, self.flag_values, flags.ListSerializer(","))


def define_seed_flag(definer: FlagDefiner) -> None:
    """Defines --seed."""
    definer.add_integer(
        "seed",
        0,
        "The random seed of the data, the initial weights and dropout.",
        minimum=0,
        maximum=2**63 - 1,
    )


def define_training_flags(definer: FlagDefiner) -> None:
    """Defines the flags that `run_training` reads, except for --out."""
    definer.add_bool("tensorboard", False, "Writes summaries to the run's tensorboard directory.")
    definer.add_enum(
        "distribute",
        "none",
        ["none", "mirrored", "workers"],
        "mirrored uses all local devices, and workers the cluster in TF_CONFIG.",
    )
    definer.add_bool("overwrite", False, "Trains from scratch, and replaces the run in --out.")
    definer.add_bool("allow_changes", False, "Continues the run in --out with other flags or code.")


def define_process_flags(definer: FlagDefiner) -> None:
    """Defines the flags that `run_application` reads."""
    definer.add_bool("compile_cache", True, "Reuses compiled programs, from the user's cache directory.")
    definer.add_bool("debug", False, "Shows tracebacks and TensorFlow's logs.")
