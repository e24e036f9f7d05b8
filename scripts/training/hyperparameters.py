"""Expands the flags into hyperparameter trials: one, a grid, or a random sample."""

import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from absl.flags import FlagValues

from fusetape.scripts.builder_flags import list_builder_flags
from fusetape.scripts.options import MAX_TRIALS, parse_hidden_widths
from fusetape.scripts.run_format import HYPERPARAMETER_FLAGS

# The distributions from which --trials samples a flag that has its default value.
_SAMPLERS: dict[str, Callable[[np.random.Generator, float], float]] = {
    "learning_rate": lambda rng, default: default * 10 ** rng.uniform(-1, 0.5),
    "dropout": lambda rng, default: rng.uniform(0.02, 0.4),
    "weight_decay": lambda rng, default: 10 ** rng.uniform(-2, 0),
}


class Hyperparameters(NamedTuple):
    """One value of each searchable flag.

    With --model, `model_arguments` has the builder's keyword arguments, and the fields of the built-in
    network keep their defaults.
    """

    optimizer: str
    schedule: str
    batch_size: int | None
    learning_rate: float
    weight_decay: float
    hidden: tuple[int, ...] = ()
    activation: str = "linear"
    dropout: float = 0.0
    l1: float | None = 0.0  # None selects the default penalty on the first layer
    l2: float = 0.0
    model_arguments: tuple[tuple[str, object], ...] = ()

    @property
    def population_key(self) -> tuple[object, ...]:
        """Trials with equal keys can be trained as one `Population`."""
        architecture = self.hidden, self.activation, self.model_arguments
        return *architecture, self.optimizer, self.schedule, self.batch_size

    def to_flag_values(self) -> dict[str, object]:
        """Returns the values by flag name, as they are written on the command line."""
        fields = self._asdict()
        values = {name: fields[name] for name in HYPERPARAMETER_FLAGS} | dict(self.model_arguments)
        return {
            name: ",".join(map(str, value)) if isinstance(value, tuple) else value
            for name, value in values.items()
        }


def generate_trials(flags: FlagValues) -> list[Hyperparameters]:
    """Returns every combination of the flags' values or, with --trials, a random sample without duplicates.

    Raises:
        ValueError: The search would train more than `MAX_TRIALS` models.
    """
    names = [name for name in HYPERPARAMETER_FLAGS if name in flags] + list_builder_flags(flags)
    choices = {name: _get_distinct_values(flags, name) for name in names}
    trial_count = flags.trials or math.prod(map(len, choices.values()))
    model_count = trial_count * (flags.folds or 1)
    if model_count > MAX_TRIALS:
        raise ValueError(
            f"The search would train {model_count:,} models, and the limit is {MAX_TRIALS:,}. "
            "Reduce --trials, --folds or the number of flag values."
        )
    if flags.trials is None:
        return [_create_trial(flags, choices, values) for values in itertools.product(*choices.values())]
    return _sample_trials(flags, choices)


def _create_trial(flags: FlagValues, names: Iterable[str], values: Iterable[Any]) -> Hyperparameters:
    fields = dict(zip(names, values, strict=True))
    model_arguments = tuple((name, fields.pop(name)) for name in list_builder_flags(flags))
    return Hyperparameters(**fields, model_arguments=model_arguments)


def _get_distinct_values(flags: FlagValues, name: str) -> list[Any]:
    """Returns the alternatives of the flag `name` in their order, or `[None]` if it is unset."""
    values: list[Any] = flags[name].value or [None]
    if name == "hidden" and flags.model is None:
        values = parse_hidden_widths(flags.hidden)
    return list(dict.fromkeys(values))


def _sample_trials(flags: FlagValues, choices: dict[str, list[Any]]) -> list[Hyperparameters]:
    rng = np.random.default_rng([flags.seed, flags.trials])

    def sample_value(name: str) -> Any:
        values = choices[name]
        has_sampler = name in _SAMPLERS and name not in list_builder_flags(flags)
        if has_sampler and values == flags[name].default:
            value = _SAMPLERS[name](rng, values[0])
            return float(f"{value:.2g}")
        return values[rng.integers(len(values))]

    # The first trial has the first value of each flag, so the search always includes the defaults.
    trials = [_create_trial(flags, choices, [values[0] for values in choices.values()])]
    for _ in range(flags.trials - 1):
        trials.append(_create_trial(flags, choices, map(sample_value, choices)))
    return list(dict.fromkeys(trials))
