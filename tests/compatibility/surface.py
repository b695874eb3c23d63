"""Lists the public interface, which is what the user docs show.

After you document a name, add it to DOCUMENTED and run this file. That adds the new lines to
surface.txt, and never removes one.
"""

import inspect
import typing
from pathlib import Path

import click
import jitney
import torch
from jitney_cli.main import cli

PINNED = Path(__file__).with_name("surface.txt")

#: Python names below ``jitney``. A trailing ``()`` pins the parameters too. Elsewhere ``()`` stands
#: for what a function returns, such as a report whose class has no public name.
DOCUMENTED = """
    Error ExportError InputError LoadError ModelWarning OutOfMemory Overloaded TimedOut
    load() save() prepare() export_onnx() quantize() optimize() split() perspective_matrix()
    cmake_prefix_path include_path link_flags cpu_capability() has_cuda_kernels()
    thread_budget() set_thread_budget()
    Model Model.example Model.infer() Model.method() Model.reset() Model.signature Model.stream()
    Model.takes_text Model.without_tokenizer()
    Model.info Model.info.optimizations Model.info.precision_error Model.info.state
    Model.explain() Model.explain().engine_share Model.explain().steps
    Signature() Signature.inputs Signature.outputs
    ValueSpec() ValueSpec.name ValueSpec.type ValueSpec.dtype ValueSpec.shape ValueSpec.optional
    ValueSpec.labels
    Batcher() Batcher.close() Batcher.run() Batcher.submit()
    Server() Server.stop() Server.url Service() Service.deploy()
    serving.ModelSettings() serving.OnDemand()
    serving.Options() serving.Repository() ray.application() ray.build()
    bench.measure_model() bench.profile() bench.RemoteModel() bench.RemoteModel.measure()
    optimize().winner.name optimize().winner.speedup
    export.Builder export.Builder.foreign_op() export.Builder.index_within() export.Builder.op()
    export.Builder.size() export.Value export.register_decomposition() export.register_lowering()
    export.register_symbolics() export.translation_table()
    export_onnx().fixed_dimensions export_onnx().free_dimensions export_onnx().inconclusive
    export_onnx().lossy export_onnx().refusals export_onnx().route export_onnx().untested_branches
    compile() compile().fixed_inputs compile().inconclusive compile().precision_error
    compile().refusals
    quantization.prepare() quantization.quantize_file() quantization.quantize_with_report()
    quantization.quantize_file().error quantization.quantize_file().measured_on
    quantization.quantize_file().choices quantization.quantize_file().changed_choices
    nn.LLTM() nn.LLTM.forward() nn.LLTMCell() nn.LLTMCell.forward()
    nn.WarpPerspective() nn.WarpPerspective.forward()
    nn.QuantLinear() nn.QuantLinear.effective_weight() nn.QuantLinear.sparsity()
    nn.QuantConv2d() nn.QuantConv2d.effective_weight() nn.QuantConv2d.sparsity()
    nn.TernaryLinear() nn.TernaryLinear.effective_weight() nn.TernaryLinear.sparsity()
    nn.TernaryConv2d() nn.TernaryConv2d.effective_weight() nn.TernaryConv2d.sparsity()
""".split()  # noqa: SIM905


def resolve(name):
    """The object that an entry of DOCUMENTED names, or the type of a dataclass's field."""
    value = jitney
    for part in name.removesuffix("()").split("."):
        if isinstance(value, property):
            value = typing.get_type_hints(value.fget)["return"]
        if part in getattr(value, "__dataclass_fields__", ()):
            value = typing.get_type_hints(value)[part]
        else:
            value = getattr(value, part.removesuffix("()"))
        if part.endswith("()"):
            value = typing.get_type_hints(value)["return"]
    return value


def _function(name, function):
    """A line for each parameter, so that adding a parameter changes no other line."""
    yield name
    for place, p in enumerate(inspect.signature(function).parameters.values()):
        if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) and p.name not in ("self", "cls"):
            plain = isinstance(p.default, bool | int | float | str | tuple | None)
            position = "" if p.kind == p.KEYWORD_ONLY else f"{place}: "
            yield f"{name}({position}{p.name}{f'={p.default!r}' if plain else ''})"


def _python():
    for name in DOCUMENTED:
        value = resolve(name)
        if name.endswith("()"):
            yield from _function(f"jitney.{name.removesuffix('()')}", value)
        else:
            yield f"jitney.{name}"


def _operators():
    """Leaves out operators that begin with an underscore, which never reach a saved file."""
    for schema in torch._C._jit_get_all_schemas():
        if schema.name.startswith("jitney::") and "::_" not in schema.name:
            yield f"{schema.name} -> {', '.join(str(result.type) for result in schema.returns)}"
            for place, argument in enumerate(schema.arguments):
                default = f"={argument.default_value!r}" if argument.has_default_value() else ""
                yield f"{schema.name}({place}: {argument.type} {argument.name}{default})"


def _commands():
    for name, command in cli.commands.items():
        for option in command.params:
            if isinstance(option, click.Option):
                yield from (f"jitney {name} {flag}" for flag in option.opts + option.secondary_opts)


def current():
    return {*_python(), *_operators(), *_commands()}


def pinned():
    return set(PINNED.read_text().splitlines())


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in sorted(current() | pinned())))
