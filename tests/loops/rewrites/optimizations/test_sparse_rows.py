import keras
import numpy as np
import pytest
import tensorflow as tf

IDS = [3, 7, 3, 90]
TABLE_FUNCTIONS = {
    "elementwise": lambda table: tf.sqrt(table * table + 1),
    "column_sum": lambda table: table / tf.reduce_sum(table, 0),
    "broadcast_row": lambda table: table - table[0],
    "cumsum": tf.cumsum,
}
OPTIMIZER_FACTORIES = {
    "Adam": keras.optimizers.Adam,
    "AdamW": lambda: keras.optimizers.AdamW(amsgrad=True),
    "RMSprop": keras.optimizers.RMSprop,
}
UPDATE_FUNCTIONS = {
    "linear": lambda sparse, table: 0.5 * (table - sparse * 3) + sparse,
    "nonlinear": lambda sparse, table: sparse * table + table,
    "scalar_offset": lambda sparse, table: sparse + 1,
}


@pytest.mark.fast_cases("elementwise", "broadcast_row")
@pytest.mark.parametrize("name", TABLE_FUNCTIONS)
def test_gather_from_function_of_table_matches_eager(rewrite_function, normal, name):
    table = tf.Variable(normal(100, 4))
    rewrite_function(lambda ids: tf.gather(TABLE_FUNCTIONS[name](table), ids), IDS).assert_matches_eager()


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIMIZER_FACTORIES)
def test_optimizer_slots_are_updated_by_scatter(rewrite_function, embedding_step_factory, name):
    create_optimizer = OPTIMIZER_FACTORIES[name]
    rewritten = rewrite_function(embedding_step_factory(create_optimizer()), IDS)
    eager_step = embedding_step_factory(create_optimizer())
    for ids in IDS, [0, 0, 0, 0], [99, 3, 5, 6]:
        (table,), _ = rewritten(ids)
        np.testing.assert_allclose(table, eager_step(ids), atol=1e-6)
    assert "ResourceScatterAdd" in rewritten.op_types


@pytest.mark.fast_cases("linear-assign_sub")
@pytest.mark.parametrize("method_name", ["assign", "assign_add", "assign_sub"])
@pytest.mark.parametrize("name", UPDATE_FUNCTIONS)
def test_assignment_of_segment_sum_skips_negative_ids(rewrite_function, normal, method_name, name):
    def create_step():
        table = tf.Variable(normal(100, 3))

        def update_table(ids):
            sparse = tf.math.unsorted_segment_sum(normal(4, 3), tf.cast(ids, tf.int16), 100)
            getattr(table, method_name)(UPDATE_FUNCTIONS[name](sparse, table))
            return table.read_value()

        return update_table

    ids = [0, -1, 0, 9]
    rewritten = rewrite_function(create_step(), ids)
    (actual,), _ = rewritten()
    np.testing.assert_allclose(actual, create_step()(ids), atol=1e-6)
    assert ("ResourceScatterAdd" in rewritten.op_types) == (name == "linear")


def test_small_updates_of_repeated_id_are_not_lost_to_rounding(rewrite_function):
    counts = tf.Variable(tf.fill([1000], 2.0**25))

    def update_counts(ids):
        return counts.assign(counts * 0.5 + tf.math.unsorted_segment_sum(tf.ones(100), ids, 1000))

    (actual,), _ = rewrite_function(update_counts, [7] * 100)()
    assert actual[7] == 2**24 + 100


@pytest.mark.slow
def test_captured_constant_can_be_assigned_and_gathered(rewrite_function, normal):
    table = tf.Variable(tf.zeros([100, 4]))
    constant = tf.constant(normal(100, 4))

    def gather_rows(ids):
        return [tf.gather(x, ids) for x in (table.assign(constant), constant, constant * table)]

    rewrite_function(gather_rows, IDS).assert_matches_eager()
