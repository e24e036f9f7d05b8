"""The options that decide how steps are traced, compiled and checked."""

import dataclasses
from typing import Literal

JitCompile = bool | Literal["auto"]


@dataclasses.dataclass(frozen=True)
class EngineOptions:
    """The options of one `Compiler`, and of the programs that it builds.

    Attributes:
        jit_compile: As for `Loop`.
        run_eagerly: As for `Loop`.
        stop_on_divergence: As for `Loop`.
        cast_float64: Whether float64 arrays are cast to float32. False if the step casts its own inputs.
        match_xla_random: Whether a step without XLA generates the random numbers that it would with XLA.
        jit_reason: Why `jit_compile` has its value, if the user did not choose it.
    """

    jit_compile: JitCompile = "auto"
    run_eagerly: bool = False
    stop_on_divergence: bool = True
    cast_float64: bool = True
    match_xla_random: bool = False
    jit_reason: str | None = None

    def __post_init__(self) -> None:
        if self.jit_compile not in (True, False, "auto"):
            raise ValueError(f"jit_compile must be True, False or 'auto', not {self.jit_compile!r}.")

    @property
    def must_compile(self) -> bool:
        """Whether every shape and every allowlisted op is compiled, whatever that costs."""
        return self.jit_compile is True
