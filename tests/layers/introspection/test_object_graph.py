"""The traversal, against explicit paths and against a reference search on random graphs."""

import collections
import dataclasses
import functools
import random
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf

from fusetape import kernels, layers
from fusetape.layers.introspection import object_graph

GAIN = 2.0


class Holder:
    def __init__(self, **attributes):
        vars(self).update(attributes)


@dataclasses.dataclass(slots=True)
class SlottedOptions:
    rate: float = 0.5


class Agent:
    def __init__(self):
        self.discount = 0.9
        self.replay_buffer = [1, 2]

    def run_step(self, x):
        return x * self.discount


class ShiftLayer(layers.Layer):
    def __init__(self):
        super().__init__()
        self._shift = 1.0
        vars(self).update(_unreferenced=2.0)

    def build(self, input_shape):
        self.factor = self.add_weight(shape=())

    def call(self, x):
        return x * self.factor + self._shift


def create_scaler(offset):
    def scale(x, power=2):
        return GAIN * x**power + offset

    return scale


def list_paths(root, settings_only=False):
    nodes = object_graph.walk_object_graph({"root": root}, settings_only)
    return [object_graph.format_path(node.path) for node in nodes]


# Checkpoints store these paths, so a difference here is a change of the file format.
@pytest.mark.parametrize(
    ("root", "expected_suffixes"),
    [
        pytest.param({"a": [1, [2]], 3: None}, [".a", "[3]", ".a[0]", ".a[1]"], id="containers"),
        pytest.param(SimpleNamespace(rate=0.1, sizes=(1, 2)), [".rate", ".sizes"], id="namespace"),
        pytest.param(
            create_scaler(1.0), [".__defaults__", ".__kwdefaults__", ".offset", ".GAIN"], id="function"
        ),
        pytest.param(
            functools.partial(np.add, 1, out=None),
            [".func", ".args", ".keywords", ".keywords.out"],
            id="partial",
        ),
        pytest.param(tf.function(np.negative), [".python_function"], id="tf_function"),
        pytest.param(kernels.fused_op(tf.square), ["._forward", "._backward"], id="fused_op"),
        pytest.param(SlottedOptions(), [".rate", ".__class__"], id="slots"),
        pytest.param(random.Random(0), [], id="framework_object"),
    ],
)
def test_stored_paths_are_unchanged(root, expected_suffixes):
    expected_paths = ["root", *(f"root{suffix}" for suffix in expected_suffixes)]
    assert list_paths(root, settings_only=True) == expected_paths


def test_stored_paths_of_layer_settings_are_unchanged():
    base_names = ["dtype_policy", "compute_dtype", "variable_dtype", "activity_regularizer", "_trainable"]
    layer = ShiftLayer()
    layer.build((None, 1))
    settings = object_graph.get_children(layer, settings_only=True)
    assert list(settings) == [*base_names, "_shift", "factor", "__class__"]
    assert {"built", "_unreferenced"} <= object_graph.get_children(layer).keys()
    assert {"root.__class__.call", "root.__class__.build.build"} <= set(list_paths(layer, settings_only=True))


def test_keras_settings_include_sublayers_and_exclude_generated_values(keras_variant):
    keras = keras_variant.keras
    paths = list_paths(keras.Sequential([keras.layers.Dense(2)]), settings_only=True)
    assert {"root.layers[0].units", "root.layers[0].kernel_initializer"} <= set(paths)
    assert [path for path in paths if path.endswith((".name", ".built", ".seed"))] == []


def test_object_reached_through_code_contributes_only_referenced_attributes():
    agent = Agent()
    paths = list_paths(agent.run_step)
    assert "root.__self__.discount" in paths
    assert "root.__self__.replay_buffer" not in paths
    assert "root.replay_buffer" in list_paths(agent)


def test_data_path_takes_precedence_over_shorter_code_path():
    shared = [0.5]
    paths = list_paths([create_scaler(shared), [[shared]]])
    assert "root[1][0][0][0]" in paths
    assert "root[0].offset[0]" not in paths


def test_set_child_assigns_closure_variables_and_globals(monkeypatch):
    monkeypatch.setitem(globals(), "GAIN", 2.0)  # restores the value after the test
    scale = create_scaler(1.0)
    object_graph.set_child(scale, "offset", 10.0)
    object_graph.set_child(scale, "GAIN", 3.0)
    assert scale(2.0) == 22.0


def test_unwrap_container_removes_tracking_wrappers():
    module = tf.Module()
    module.containers = [[1], {"a": 1}, ([1],)]
    unwrapped_types = [type(object_graph.unwrap_container(value)) for value in module.containers]
    assert unwrapped_types == [list, dict, tuple]


def test_stores_children_in_dict_excludes_slots_and_code():
    assert object_graph.stores_children_in_dict(Holder())
    assert not any(map(object_graph.stores_children_in_dict, [SlottedOptions(), create_scaler(0), Holder]))


def test_may_read_shapes_follows_called_functions():
    def get_batch_size(x):
        return x.shape[0]

    assert object_graph.may_read_shapes({"step": lambda x: x / get_batch_size(x)})
    assert not object_graph.may_read_shapes({"step": create_scaler(1.0), "model": layers.Dense(2)})


def create_random_graph(generator):
    """Returns containers that reference each other at random, and the `{key: child}` of each by id."""
    container_types = [list, dict, collections.deque, SimpleNamespace]
    containers = [generator.choice(container_types)() for _ in range(generator.randint(1, 12))]
    children_by_id = {}
    for container in containers:
        values = generator.choices([*containers, 1.5, "text", None], k=generator.randint(0, 4))
        if isinstance(container, list | collections.deque):
            children = dict(enumerate(values))
            container.extend(values)
        else:
            children = {f"key_{index}": value for index, value in enumerate(values)}
            mapping = container if isinstance(container, dict) else vars(container)
            mapping.update(children)
        children_by_id[id(container)] = children
    return containers, children_by_id


def compute_depths(root, children_by_id):
    """Returns the length of the shortest path to each reachable container, by id."""
    depths = {id(root): 0}
    for _ in children_by_id:
        for parent_id, depth in list(depths.items()):
            for child_id in map(id, children_by_id[parent_id].values()):
                if child_id in children_by_id:
                    depths[child_id] = min(depths.get(child_id, depth + 1), depth + 1)
    return depths


@pytest.mark.parametrize("seed", range(50))
def test_walk_yields_each_reference_of_a_random_graph_once_by_a_shortest_path(seed):
    generator = random.Random(seed)
    containers, children_by_id = create_random_graph(generator)
    root = containers[0]
    depths = compute_depths(root, children_by_id)
    _, *nodes = object_graph.walk_object_graph({"root": root})

    expected_references = [(parent_id, key) for parent_id in depths for key in children_by_id[parent_id]]
    actual_references = [(id(node.parent), node.path[-1]) for node in nodes]
    assert collections.Counter(actual_references) == collections.Counter(expected_references)
    path_lengths = [len(node.path) for node in nodes]
    assert path_lengths == sorted(path_lengths)
    assert path_lengths == [depths[id(node.parent)] + 2 for node in nodes]
    assert len({object_graph.format_path(node.path) for node in nodes}) == len(nodes)
    for node in nodes:
        value = root
        for key in node.path[1:]:
            value = children_by_id[id(value)][key]
        assert value is node.value

    for node in nodes:
        marker = object()
        object_graph.set_child(node.parent, node.path[-1], marker)
        assert object_graph.get_children(node.parent)[node.path[-1]] is marker
