"""Updates what a Keras layer derives from its weights, after they have been loaded."""

from fusetape.layers.introspection import tracking
from fusetape.layers.introspection.keras_versions import is_keras_layer


def update_derived_state(root: object) -> None:
    """Calls `finalize_state` on the Keras layers under `root` that have weights, as `load_weights` does.

    `Normalization`, for one, computes with copies of its mean and variance that only this method updates.
    """
    for module in tracking.iter_modules(root):
        if (
            is_keras_layer(module)
            and hasattr(module, "finalize_state")
            and tracking.get_direct_weights(module)
        ):
            module.finalize_state()
