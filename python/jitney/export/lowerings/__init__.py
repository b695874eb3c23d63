"""From operators to ONNX nodes.

onnxscript's library does most of the work. jitney has lowerings of its own where that library has
none, reads sizes that may be free, or would lose what is proven of them.
"""

from jitney.export.lowerings import (  # noqa: F401
    creation,
    elementwise,
    indexing,
    layers,
    lltm,
    quantized,
    recipes,
    recurrent,
    reductions,
    resizing,
    scalars,
    shapes,
    torch_quantized,
    warp,
)
