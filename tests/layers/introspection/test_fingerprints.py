"""Fingerprints, against the text that existing checkpoints store and on random values."""

import copy
import enum
import inspect
import pathlib
import random
import sys
from types import SimpleNamespace

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

from fusetape import kernels, layers
from fusetape.layers.core.randomness import SeedStream
from fusetape.layers.introspection import fingerprints, object_graph


class Mode(enum.Enum):
    FAST = 1


def create_table(keys, values):
    return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, values), default_value=-1)


def compile_function(source):
    namespace = {}
    exec(source, namespace)
    return namespace["scale"]


# Checkpoints store these strings, so a difference here is a change of the file format.
STORED_FINGERPRINTS = {
    "none": (lambda: None, "None"),
    "float": (lambda: 1e-7, "1e-07"),
    "string": (lambda: "auto", "'auto'"),
    "long_string": (lambda: "x" * 59, "'xxxxxxxxxxxxxxxxxxxxxxxxxxxxx... #8e498a9d62f4774a"),
    "flat_tuple": (lambda: (1, "a"), "[1, 'a']"),
    "nested_list": (lambda: [[1], 2], "a list of 2"),
    "dict": (lambda: {"b": 1, "a": 2}, "{'b', 'a'}"),
    "set": (lambda: {"b", "a"}, "{'a', 'b'}"),
    "numpy_scalar": (lambda: np.float32(0.5), "0.5"),
    "small_array": (lambda: np.eye(2), "[[1.0, 0.0], [0.0, 1.0]]"),
    "large_array": (lambda: np.arange(6, dtype="float32").reshape(2, 3), "float32[2, 3] #dcd21c42ccaa9d2a"),
    "object_array": (lambda: np.array(list("abcde"), object), "object[5] #721f65c59b118654"),
    "tensor": (lambda: tf.range(5), "int32[5] #37573ad40b4916e8"),
    "dataframe": (lambda: pd.DataFrame({"a": np.arange(5.0)}), "float64[5, 1] #976fa072791d48ea"),
    "tf_variable": (lambda: tf.Variable(np.zeros((2, 3), "float32")), "a variable float32[2, 3]"),
    "keras_variable": (lambda: keras.Variable(np.zeros(2), dtype="float64"), "a variable float64[2]"),
    "sparse_tensor": (lambda: tf.sparse.eye(2), "SparseTensor ['[[0, 0], [1, 1]]', '[1.0, 1.0]', '[2, 2]']"),
    "lookup_table": (lambda: create_table([2, 1], [20, 10]), "StaticHashTable ['[1, 2]', '[10, 20]']"),
    "dtype": (lambda: tf.float32, "tf.float32"),
    "shape": (lambda: tf.TensorShape([None, 3]), "TensorShape([None, 3])"),
    "policy": (lambda: keras.DTypePolicy("mixed_bfloat16"), "mixed_bfloat16"),
    "enum": (lambda: Mode.FAST, "<Mode.FAST: 1>"),
    "slice": (lambda: slice(1, 4), "slice(1, 4, None)"),
    "path": (lambda: pathlib.PurePosixPath("data/train.csv"), "PurePosixPath('data/train.csv')"),
    "function": (lambda: create_table, "create_table"),
    "class": (lambda: Mode, "Mode"),
    "module": (lambda: np, "numpy"),
    "namespace": (lambda: SimpleNamespace(rate=0.1), "SimpleNamespace"),
    "activation": (lambda: kernels.get_activation("tanh"), "tanh"),
    "layer": (lambda: layers.Dense(2), "Dense"),
    "seed_stream": (lambda: SeedStream(1), "SeedStream"),
}


@pytest.mark.parametrize("case", STORED_FINGERPRINTS)
def test_stored_fingerprint_is_unchanged(case):
    create_value, expected = STORED_FINGERPRINTS[case]
    assert fingerprints.compute_fingerprint(create_value()) == expected


def test_stored_hashes_are_unchanged():
    assert fingerprints.compute_checksum(np.int64(3)) == "int64[] #4d922029c1f42e7d"
    assert fingerprints.compute_digest(["rate", 0.5]) == "#c8091c891469934e"
    assert (
        fingerprints.compute_deep_fingerprint({"rate": 0.5, "sizes": [1, 2]})
        == "[\"{'rate', 'sizes'}\", '0.5', '[1, 2]']"
    )


def test_stored_code_checksum_is_unchanged():
    checksums_by_version = {(3, 11): "code #bfab0b1320955820"}
    if sys.version_info[:2] not in checksums_by_version:
        pytest.skip("bytecode differs between Python versions")
    function = compile_function("def scale(x): return 2 * abs(x)")
    assert fingerprints.compute_code_checksum(function) == checksums_by_version[sys.version_info[:2]]


def test_code_checksum_ignores_layout_and_covers_nested_code():
    sources = [
        "def scale(x): return lambda: 2 * x",
        "\n\ndef scale(x):\n    # A comment.\n    return lambda: 2 * x",
        "def scale(x): return lambda: 3 * x",
    ]
    original, reformatted, modified = (
        fingerprints.compute_code_checksum(compile_function(source)) for source in sources
    )
    assert original == reformatted != modified


def test_only_user_code_under_a_custom_layer_is_a_setting():
    class CustomLayer(layers.Layer):
        def build(self, input_shape):
            pass

    nodes = list(object_graph.walk_object_graph({"layer": CustomLayer()}, settings_only=True))
    paths = [
        object_graph.format_path(node.path) for node in nodes if fingerprints.needs_code_checksum(node.value)
    ]
    assert paths == ["layer.__class__.build.build"]
    assert not any(inspect.ismodule(node.value) for node in nodes)


def test_symbolic_tensor_has_a_constant_fingerprint():
    with tf.Graph().as_default():
        assert fingerprints.compute_fingerprint(tf.constant(1.0)) == "a traced tensor"


def test_checksum_ignores_memory_layout_and_covers_shape_and_dtype():
    array = np.zeros((2, 3), "int32")
    array[0, 1] = 1
    assert fingerprints.compute_checksum(array) == fingerprints.compute_checksum(np.asfortranarray(array))
    variants = [array, array.reshape(3, 2), array.view("float32"), array[::-1]]
    assert len(set(map(fingerprints.compute_checksum, variants))) == len(variants)


def create_random_tree(generator, depth):
    if depth == 0:
        value = generator.random()
        return generator.choice([value, str(value) * 5, np.full(generator.randint(1, 8), value)])
    children = [
        create_random_tree(generator, generator.randrange(depth)) for _ in range(generator.randint(1, 4))
    ]
    named_children = {f"key_{index}": child for index, child in enumerate(children)}
    return generator.choice([children, named_children, SimpleNamespace(**named_children)])


@pytest.mark.parametrize("seed", range(30))
def test_deep_fingerprint_of_a_random_tree_survives_copying_and_detects_any_mutation(seed):
    tree = create_random_tree(random.Random(seed), depth=4)
    expected = fingerprints.compute_deep_fingerprint(tree)
    assert fingerprints.compute_deep_fingerprint(copy.deepcopy(tree)) == expected
    _, *nodes = object_graph.walk_object_graph({"tree": tree})
    for path, parent, value in nodes:
        object_graph.set_child(parent, path[-1], -1.0)
        assert fingerprints.compute_deep_fingerprint(tree) != expected, path
        object_graph.set_child(parent, path[-1], value)
