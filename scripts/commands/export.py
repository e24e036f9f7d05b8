"""The `fusetape export` command."""

import os
from pathlib import Path

from absl.flags import FlagValues

from fusetape.scripts import run_format
from fusetape.scripts.output_files import write_text
from fusetape.scripts.preprocessing.pipeline import Preprocessor
from fusetape.scripts.run_directory import RunDirectory


def run_command(flags: FlagValues) -> None:
    """Exports the run's model to --out, beside a JSON file that describes its inputs and outputs."""
    run_directory = RunDirectory(flags.run)
    preprocessor = run_directory.load_preprocessor()
    run_directory.check_builder(flags.model)
    output_path = os.path.expanduser(flags.out)
    preprocessor_path = Path(f"{os.path.abspath(output_path)}.{run_format.PREPROCESSOR_FILE}")
    _check_replaceable(preprocessor_path)

    # Importing TensorFlow takes seconds, so the paths are checked first.
    from fusetape import layers
    from fusetape.scripts.serving import ServingModel

    serving_model = ServingModel(run_directory.load_model(flags.model), preprocessor)
    layers.export(serving_model, output_path, serving_model.input_spec)
    write_text(preprocessor_path, serving_model.caller_preprocessor.to_json())
    print(f"Wrote {output_path}. It accepts raw numbers, and {preprocessor_path.name} describes its inputs.")


def _check_replaceable(preprocessor_path: Path) -> None:
    """Raises `ValueError` if `preprocessor_path` exists and is not a serialized `Preprocessor`."""
    if not preprocessor_path.exists():
        return
    try:
        Preprocessor.from_json(preprocessor_path.read_text("utf-8"))
    except ValueError:
        raise ValueError(
            f"The export would overwrite {preprocessor_path}, which fusetape did not write. "
            "Choose another --out."
        ) from None
