"""Saved arrays reach the variables that they were saved from."""

from hypothesis import given
from hypothesis import strategies as st

from fusetape.layers.saving import checkpoint_keys as keys
from fusetape.loops.checkpoints.variable_layout import VariableEntry, match_variables

SPECS = st.sampled_from(["float32[]", "float32[2]"])


@given(st.lists(SPECS, min_size=1, max_size=5), st.lists(SPECS, max_size=3), st.data())
def test_weights_match_by_name_in_any_order_and_beside_any_metrics(weight_specs, metric_specs, data):
    weights = [
        VariableEntry(keys.WEIGHTS_GROUP, f"w{index}", spec) for index, spec in enumerate(weight_specs)
    ]
    metrics = [VariableEntry(keys.METRICS_GROUP, "", spec) for spec in metric_specs]
    current = data.draw(st.permutations(weights + metrics))
    saved_indices, differences = match_variables(weights, current)
    assert not differences
    assert saved_indices == {current.index(weight): index for index, weight in enumerate(weights)}

    (difference,) = match_variables(weights, weights[1:] + metrics).differences
    assert difference.is_fatal
    assert "weights: w0" in str(difference)
