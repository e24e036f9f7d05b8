"""Checksums of what a dataset was built from, which identify it in a checkpoint without iterating over it."""

import inspect
import os
from collections.abc import Iterator
from types import FunctionType

import numpy as np
import tensorflow as tf

from fusetape.kernels.xla.private import get_input_datasets
from fusetape.kernels.xla.tracing import iter_node_defs
from fusetape.layers.introspection import object_graph, tracking
from fusetape.layers.introspection.fingerprints import compute_checksum, compute_digest, compute_fingerprint

_MAX_FILES = 64
_MAX_BYTES_PER_FILE = 2**20
# A Dataset attribute with one of these in its name affects only the order or the speed of the elements.
_IGNORED_ATTRIBUTE_WORDS = ("seed", "buffer", "parallel")
# `Dataset.from_generator` wraps the generator in at most this many closures.
_MAX_CLOSURE_DEPTH = 3


def iter_source_checksums(dataset: object) -> Iterator[str]:
    """Yields checksums of the arrays, files, counts and constants of `dataset` and of its input datasets."""
    if not isinstance(dataset, tf.data.Dataset):  # a PyDataset, or a generator, which has no attributes
        yield from _iter_numeric_fingerprints(dataset)
        return
    input_datasets = get_input_datasets(dataset)
    for name, value in sorted(vars(dataset).items()):
        if isinstance(value, tf.data.Dataset):  # such as a reader's file names
            input_datasets.append(value)
        if not any(word in name for word in _IGNORED_ATTRIBUTE_WORDS):
            yield from _iter_attribute_checksums(value)
    unique_datasets = {id(input_dataset): input_dataset for input_dataset in input_datasets}
    for input_dataset in unique_datasets.values():
        yield from iter_source_checksums(input_dataset)


def _iter_attribute_checksums(value: object) -> Iterator[str]:
    function = getattr(value, "function", None)  # the traced function of a `map` or a `filter`
    captured_inputs = getattr(function, "captured_inputs", ())
    for leaf in tracking.iter_leaves([value, captured_inputs]):
        if isinstance(leaf, tf.Tensor) and leaf.dtype not in (tf.resource, tf.variant):
            yield compute_checksum(leaf)
            if leaf.dtype == tf.string:
                yield from _iter_file_digests(leaf)
    if function is not None:
        yield from _compute_constant_checksums(function.graph)
        yield from _iter_generator_fingerprints(getattr(value, "_func", None), _MAX_CLOSURE_DEPTH)


def _compute_constant_checksums(graph: tf.Graph) -> list[str]:
    constants = (node.attr["value"].tensor for node in iter_node_defs(graph) if node.op == "Const")
    arrays = (tf.make_ndarray(constant) for constant in constants if constant.dtype != tf.string)
    return sorted(map(compute_checksum, arrays))


def _iter_file_digests(strings: tf.Tensor) -> Iterator[str]:
    """Yields a digest of the size and the first bytes of each file in an evenly spaced sample of paths."""
    paths = np.ravel(strings)
    stride = len(paths) // _MAX_FILES + 1
    for path in filter(os.path.isfile, paths[::stride]):
        with open(path, "rb") as file:
            yield compute_digest([os.path.getsize(path), file.read(_MAX_BYTES_PER_FILE)])


def _iter_generator_fingerprints(function: object, max_depth: int) -> Iterator[str]:
    """Finds the Python generator in the closures of `function`, and fingerprints the numbers it reads."""
    generator = getattr(function, "_generator", None)
    if generator is not None:
        yield from _iter_numeric_fingerprints(generator)
    elif max_depth and isinstance(function, FunctionType):
        for closure_value in inspect.getclosurevars(function).nonlocals.values():
            yield from _iter_generator_fingerprints(closure_value, max_depth - 1)


def _iter_numeric_fingerprints(source: object) -> Iterator[str]:
    """Yields a fingerprint of each array, number and list of scalars that `source` references."""
    for node in object_graph.walk_object_graph({"source": source}, settings_only=True):
        is_scalar_list = isinstance(node.value, list) and object_graph.has_only_scalars(node.value)
        if is_scalar_list or isinstance(node.value, np.ndarray | int | float):
            array = np.asarray(node.value)
            if array.ndim == 1 and array.dtype.kind in "iuU":
                array = np.sort(array)  # indices or file names, which the source may shuffle in place
            yield compute_fingerprint(array)
