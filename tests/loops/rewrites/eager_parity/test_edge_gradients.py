import numpy as np
from tensorflow import raw_ops


def test_zero_upstream_gradient_stays_zero_at_infinite_derivative(rewrite_function):
    def compute_gradients(y, upstream):
        gradient_ops = [raw_ops.SqrtGrad, raw_ops.RsqrtGrad, raw_ops.ReciprocalGrad]
        return [gradient_op(y=y, dy=upstream) for gradient_op in gradient_ops]

    y, upstream = np.meshgrid(np.float32([0, np.inf, 2]), np.float32([0, 1]))
    rewrite_function(compute_gradients, y, upstream).assert_matches_eager()


def test_activation_gradients_match_eager_at_zero_and_nan(rewrite_function):
    def compute_gradients(x, upstream):
        return [
            raw_ops.ReluGrad(gradients=upstream, features=x),
            raw_ops.Relu6Grad(gradients=upstream, features=x),
            raw_ops.EluGrad(gradients=upstream, outputs=x),
            raw_ops.SeluGrad(gradients=upstream, outputs=x),
        ]

    x, upstream = np.meshgrid(np.float32([-0.5, 0, 1, 7, np.nan]), np.float32([1, np.inf, np.nan]))
    rewrite_function(compute_gradients, x, upstream).assert_matches_eager()
