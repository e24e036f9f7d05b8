"""Convolutions, pooling and resizing, which treat each image of a batch independently."""

import functools

from fusetape.kernels.graph.blocks import Node
from fusetape.loops.sharding.signature import ShardingRule, Signature

_BATCH = ["batch"]
_FORWARD = Signature([_BATCH], [_BATCH])
_IMAGE_GRADIENT = Signature([(), (), _BATCH], [_BATCH], shape_input=0)
_KERNEL_GRADIENT = Signature([_BATCH, (), _BATCH], [()], is_summed=True)
_SIGNATURES = {
    "AvgPool AvgPool3D Conv2D Conv3D DepthwiseConv2dNative MaxPool MaxPool3D": _FORWARD,
    "DepthToSpace ResizeBilinear ResizeNearestNeighbor ResizeNearestNeighborGrad SpaceToDepth": _FORWARD,
    "Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput": _IMAGE_GRADIENT,
    "Conv2DBackpropFilter Conv3DBackpropFilterV2 DepthwiseConv2dNativeBackpropFilter": _KERNEL_GRADIENT,
    "AvgPool3DGrad AvgPoolGrad": Signature([(), _BATCH], [_BATCH], shape_input=0),
    "MaxPool3DGrad MaxPoolGrad": Signature([_BATCH] * 3, [_BATCH]),
    "ResizeBilinearGrad": Signature([_BATCH] * 2, [_BATCH]),
}


def _label_images(signature: Signature, node: Node) -> Signature | None:
    """Excludes a window that extends along the batch axis, which is the first in every data format."""
    sizes = [node.get_attr(name, [1])[0] for name in ("ksize", "strides", "dilations")]
    if set(sizes) != {1} or any(node.get_attr("explicit_paddings", [])[:2]):
        return None
    return signature


RULES: dict[str, ShardingRule] = {
    op_type: functools.partial(_label_images, signature)
    for op_types, signature in _SIGNATURES.items()
    for op_type in op_types.split()
}
