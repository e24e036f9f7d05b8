import keras
import numpy as np
import pytest

IDS = [3, 7, 3, 90]


@pytest.mark.fast_cases("Adagrad")
@pytest.mark.parametrize("optimizer_class", [keras.optimizers.Adagrad, keras.optimizers.RMSprop])
def test_division_by_positive_root_computes_only_gathered_rows(
    rewrite_function, embedding_step_factory, optimizer_class
):
    rewritten = rewrite_function(embedding_step_factory(optimizer_class(0.1)), IDS)
    eager_step = embedding_step_factory(optimizer_class(0.1))
    (table,), _ = rewritten()
    np.testing.assert_allclose(table, eager_step(IDS), atol=1e-6)
    hlo_lines = rewritten.get_optimized_hlo().splitlines()
    assert not any("f32[100,4]" in line and "sqrt(" in line for line in hlo_lines)


@pytest.mark.slow
def test_division_by_table_with_zeros_matches_eager_nan(rewrite_function, embedding_step_factory):
    def create_step():
        optimizer = keras.optimizers.Adagrad(0.1, epsilon=0.0, initial_accumulator_value=0.0)
        return embedding_step_factory(optimizer)

    (table,), _ = rewrite_function(create_step(), IDS, fallback_ops=["Fill", "ScatterNd", "Where"])()
    np.testing.assert_allclose(table, create_step()(IDS), atol=1e-6)
