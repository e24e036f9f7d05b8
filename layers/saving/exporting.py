"""Exports a model for serving, as a SavedModel or a TFLite file."""

import inspect
import os
import re
import tempfile
from pathlib import Path
from typing import Any

import tensorflow as tf

from fusetape.kernels.types import ConcreteFunction, Nest
from fusetape.kernels.xla.private import ConverterError, enter_export
from fusetape.layers.core import calling, inputs
from fusetape.layers.core.layer import Layer
from fusetape.layers.introspection import object_graph, tracking
from fusetape.layers.introspection.tracking import Module
from fusetape.layers.saving import archive

# A suffix that denotes a file format. Suffixes such as ".v2" or ".95" are common in directory names.
_FILE_SUFFIX_PATTERN = re.compile(r"\.(?!v\d+$|saved_?model$)[a-z]\w*", re.IGNORECASE)
# Identifies the TFLite files that `export` wrote. It follows the flatbuffer, so readers ignore it.
_TFLITE_TRAILER = b"fusetape"
# Identify the SavedModels that `export` wrote: the root object's members, and the files besides the assets.
_SAVED_MODEL_MEMBERS = frozenset({"serve", "__call__", "weights", "signatures"})
_SAVED_MODEL_FILE_PATTERN = re.compile(
    r"saved_model\.pb|fingerprint\.pb|variables/variables\.(index|data-\d+-of-\d+)"
)


def export(model: Module, path: str | os.PathLike[str], input_spec: Nest = None) -> None:
    """Writes the model's inference pass, for any batch size, to run with neither fusetape nor XLA.

    Args:
        model: A built layer, or any tf.Module if `input_spec` is given.
        path: A file name with the suffix ".tflite" for a TFLite file of built-in ops, or a directory name
            for a SavedModel. Existing content is replaced only if `export` wrote it.
        input_spec: A tf.TensorSpec for the input, or a structure of them. Defaults to the shapes and dtypes
            of the model's first call.

    Raises:
        ValueError: `path` has another format's suffix or other content, the input spec is unknown, a native
            op has no reference implementation, or TFLite lacks one of the model's ops or tables.
        OSError: `path` cannot be written.
    """
    is_directory = os.fspath(path).endswith(("/", os.sep)) or Path(path).is_dir()
    path = Path(path)
    is_tflite = path.suffix.lower() == ".tflite"
    if not (is_tflite or is_directory) and _FILE_SUFFIX_PATTERN.fullmatch(path.suffix):
        raise ValueError(
            f"export cannot write a {path.suffix} file. Pass a .tflite file as `path`, or a directory for a "
            "SavedModel (with a trailing slash if its name contains a dot)."
        )
    is_replaceable = _is_replaceable_tflite if is_tflite else _is_replaceable_saved_model
    if path.exists() and not is_replaceable(path):
        raise ValueError(f"{path} has content that export did not write, so it will not replace it.")
    if input_spec is None:
        input_spec = _get_recorded_input_spec(model)
    serving_module = tf.Module()
    serving_module.serve = tf.function(
        lambda x: calling.call_layer(model, x, False), input_signature=[input_spec], autograph=False
    )
    with enter_export():  # in which a native op is replaced by its reference implementation
        signature = serving_module.serve.get_concrete_function()
    serving_module.__call__ = serving_module.serve
    serving_module.weights = list(signature.variables)
    if resources := _find_resources(model, signature):
        serving_module.resources = resources
    if is_tflite:
        _write_tflite(serving_module, signature, path)
    else:
        _write_saved_model(serving_module, signature, path)


def _get_recorded_input_spec(model: Module) -> Any:
    if not isinstance(model, Layer) or model._record.input_spec is None:
        raise ValueError("export needs the input's shape. Call the model first, or pass `input_spec`.")
    if any(weight.dtype == "float64" for weight in tracking.get_weights(model)):
        return model._record.input_spec
    # Without float64 weights, a float64 input only reflects NumPy's default dtype.
    return inputs.map_arrays(_convert_spec_to_float32, model._record.input_spec)


def _convert_spec_to_float32(spec: tf.TensorSpec) -> tf.TensorSpec:
    return tf.TensorSpec(spec.shape, tf.float32) if spec.dtype.is_floating else spec


def _find_resources(model: Module, signature: ConcreteFunction) -> list[Any]:
    """Returns the lookup tables and other resources that `signature` captures, apart from variables."""
    missing_handle_ids = {id(tensor) for tensor in signature.captured_inputs if tensor.dtype == tf.resource}
    missing_handle_ids -= {id(variable.handle) for variable in signature.variables}
    if not missing_handle_ids:
        return []
    resources = []
    for _, _, value in object_graph.walk_object_graph({"model": model}):
        if inspect.ismethod(value):  # such as `table.lookup`
            value = value.__self__
        if not isinstance(value, tf.__internal__.tracking.Trackable) or tracking.is_module(value):
            continue
        # A StaticVocabularyTable or a loaded SavedModel owns tables that are not in the object graph.
        for trackable in tf.train.TrackableView(value).descendants():
            is_resource = hasattr(type(trackable), "resource_handle")
            if is_resource and id(trackable.resource_handle) in missing_handle_ids:
                missing_handle_ids.remove(id(trackable.resource_handle))
                resources.append(trackable)
    return resources


def _write_tflite(serving_module: tf.Module, signature: ConcreteFunction, path: Path) -> None:
    # The converter drops the initializer of a table that reads an asset, and the first lookup then fails.
    trackables = tf.train.TrackableView(serving_module).descendants()
    if any(isinstance(trackable, tf.saved_model.Asset) for trackable in trackables):
        raise ValueError(
            "TFLite does not support this model: a lookup table reads its vocabulary from a file. "
            "Pass the vocabulary as a list, or export a SavedModel instead."
        )
    try:
        flatbuffer = tf.lite.TFLiteConverter.from_concrete_functions([signature], serving_module).convert()
    except ConverterError as error:
        raise ValueError(
            f"TFLite does not support this model: {_summarize_converter_error(error)}. "
            "Export a SavedModel instead."
        ) from error
    with archive.write_atomically(path) as temporary_path:
        temporary_path.write_bytes(flatbuffer + _TFLITE_TRAILER)


def _summarize_converter_error(error: ConverterError) -> str:
    unsupported_ops = sorted(set(re.findall(r"'tf\.(\w+)' op", str(error))))
    if unsupported_ops:
        return f"it has no built-in op for {', '.join(unsupported_ops)} on these dtypes"
    return str(error).splitlines()[0][:200]


def _write_saved_model(serving_module: tf.Module, signature: ConcreteFunction, path: Path) -> None:
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as staging_directory:
        new_directory = Path(staging_directory, "new")
        try:
            tf.saved_model.save(serving_module, str(new_directory), signatures=signature, options=options)
        except tf.errors.OpError as error:
            reason = error.message.splitlines()[0].rpartition("; ")[2]
            raise OSError(f"Cannot write {path}: {reason}") from error
        if path.exists():
            path.rename(Path(staging_directory, "old"))
        new_directory.rename(path)


def _is_replaceable_tflite(path: Path) -> bool:
    """Returns whether `path` is an empty file, or a file that `export` wrote."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - len(_TFLITE_TRAILER)))
        return file.read() in (b"", _TFLITE_TRAILER)


def _is_replaceable_saved_model(path: Path) -> bool:
    """Returns whether `path` is a directory without files, or with only a SavedModel that `export` wrote."""
    if not path.is_dir():
        return False
    entries = (entry for entry in path.rglob("*") if entry.is_symlink() or not entry.is_dir())
    files = {entry.relative_to(path).as_posix() for entry in entries}
    try:
        meta_graphs = tf.__internal__.saved_model.parse_saved_model(str(path)).meta_graphs
    except OSError:
        return not files
    members: set[str] = set()
    for meta_graph in meta_graphs:
        for root in meta_graph.object_graph_def.nodes[:1]:
            members.update(child.local_name for child in root.children)
        files -= {f"assets/{asset.filename}" for asset in meta_graph.asset_file_def}
    members.discard("resources")
    return members == _SAVED_MODEL_MEMBERS and all(map(_SAVED_MODEL_FILE_PATTERN.fullmatch, files))
