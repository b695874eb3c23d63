"""Interprets a TorchScript graph, and builds an equivalent ONNX graph.

This is a partial evaluator. It computes at once whatever is the same for all inputs, such as
modules, strings, ranks and lists of known length. Everything else becomes ONNX nodes.

The *sample runs* execute the model on a few concrete inputs alongside the conversion. Their values,
the *samples*, give dtypes and ranks, and show which results are views. A *dry run* interprets code
on the samples alone, and adds no nodes.

A *path* is one way through the model's branches. Where two paths cannot be merged after a branch,
the conversion *forks*: it converts the rest of the block once for each path.

A *dynamic list* is a list whose length is known only at run time.
"""
