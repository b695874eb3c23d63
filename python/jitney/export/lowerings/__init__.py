"""Lowerings, which turn torch's operators into ONNX nodes.

onnxscript's library does most of the work. jitney has its own lowering where that library has none,
needs a size that may be free, or would lose track of symbolic sizes.
"""

from jitney.export.lowerings import (  # noqa: F401
    attention,
    creation,
    decompositions,
    elementwise,
    indexing,
    linear_layers,
    lltm,
    normalization,
    pooling,
    quantized,
    recurrent,
    reductions,
    resizing,
    scalars,
    shapes,
    torch_quantized,
    warp,
)
