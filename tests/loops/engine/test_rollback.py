import pytest
import tensorflow as tf

from fusetape.loops.engine.failures import StepFailedError
from fusetape.loops.engine.rollback import VariableSnapshot, call_with_rollback
from fusetape.loops.rewrites.check_registry import CheckRegistry


@pytest.mark.parametrize(("is_valid", "expected"), [(True, [2, 3]), (False, [1, 2])])
def test_restore_unless_keeps_only_a_valid_update(execution_mode, is_valid, expected):
    variable = tf.Variable([1.0, 2.0])

    @execution_mode
    def update_variable(is_valid):
        snapshot = VariableSnapshot.capture_values([variable])
        variable.assign_add([1.0, 1.0])
        snapshot.restore_unless(is_valid)

    update_variable(tf.constant(is_valid))
    assert variable.numpy().tolist() == expected


def test_restore_unless_restores_the_shape_of_a_resizable_variable():
    variable = tf.Variable([1.0], shape=[None])

    @tf.function
    def grow_variable():
        snapshot = VariableSnapshot.capture_values([variable])
        variable.assign([5.0, 6.0])
        snapshot.restore_unless(tf.constant(False))

    grow_variable()
    assert variable.numpy().tolist() == [1]


def test_kernel_error_restores_a_sparse_update():
    variable = tf.Variable([1.0, 2.0])

    def update_and_fail():
        variable.scatter_add(tf.IndexedSlices([5.0], [0]))
        return tf.gather(variable, 9)

    with pytest.raises(StepFailedError, match="9"):
        call_with_rollback(update_and_fail, VariableSnapshot.capture_values([variable]), CheckRegistry())
    assert variable.numpy().tolist() == [1, 2]
