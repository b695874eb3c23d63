"""The commands and their options. Each command imports its implementation only when it runs."""

import functools
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from jitney_cli.serve_options import serve_options
from jitney_cli.timing_options import bench_options, optimize_options

Command = Callable[..., None]

_SPEC_HELP = (
    "[NAME=] and then a file (.npy, .npz, .json, an image), a scalar, or DTYPE:DIMS for generated "
    "data, where a name marks a free dimension: x=float32:batch,3,224,224. May be repeated."
)

_inputs = click.option("--input", "specs", metavar="SPEC", multiple=True, help=_SPEC_HELP)
_store_example = click.option(
    "--store-example/--no-store-example",
    default=None,
    help="Store your example in the result, or no example.  [default: store generated data]",
)
_folder = click.argument("folder", metavar="OUT_DIR", type=click.Path(path_type=Path))
_device = click.option("--device", metavar="cpu|cuda[:N]", default="cpu", help="[default: cpu]")
_precision = click.option(
    "--precision",
    type=click.Choice(["saved", "bfloat16"]),
    default="saved",
    show_default=True,
    help="bfloat16 rounds the inputs and weights of layers, and reports the error.",
)
_json = click.option("--json", "as_json", is_flag=True, help="Report as JSON.")
_model = click.argument("path", metavar="MODEL", type=click.Path(path_type=Path, readable=False))


def _common(command: Command) -> Command:
    """Adds the options of every command, and turns failures into a message and exit status 1."""

    @click.option(
        "--op-library",
        "op_libraries",
        metavar="FILE.so",
        multiple=True,
        help="A library of custom operators that the model uses. May be repeated.",
    )
    @click.option("--method", metavar="NAME", help="The method to use.  [default: forward]")
    @click.option("--debug", is_flag=True, help="Show a traceback on failure.")
    @functools.wraps(command)
    def guarded(debug: bool, **options: Any) -> None:
        try:
            command(**options)
        except (click.ClickException, click.exceptions.Exit, BrokenPipeError):
            raise
        except Exception as error:
            if debug or click.get_current_context().find_root().params["debug"]:
                raise
            raise click.ClickException(str(error) or type(error).__name__) from error

    return guarded


def _writes(command: Command) -> Command:
    """Tells jitney's writers which files the options name, so that none of them is replaced."""

    @functools.wraps(command)
    def guarded(**options: Any) -> None:
        from jitney.common.files import reading

        from jitney_cli.inputs import files_in

        named = [*options["op_libraries"], *options.get("lowerings", ()), options.get("labels")]
        with reading([*files_in(options["specs"]), *filter(None, named)]):
            command(**options)

    return guarded


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="jitney")
@click.option("--debug", is_flag=True, help="Show a traceback on failure.")
def cli(debug: bool) -> None:
    """Run, speed up, export and serve TorchScript models."""


@cli.command()
@_model
@click.option(
    "--plan",
    is_flag=True,
    help="Run the model, and show each step's kernel, layout and time, and what stays with torch.",
)
@_inputs
@_json
@_common
def inspect(**options: Any) -> None:
    """Show a model's signature, operators, size and state, and what is missing."""
    from jitney_cli.inspect import inspect_model

    inspect_model(**options)


@cli.command()
@_model
@_inputs
@click.option(
    "--output",
    metavar="FILE",
    type=click.Path(path_type=Path),
    help="Save the outputs: as .csv, .tsv or .npz; for one input also as .json or .npy, and for "
    "many as .jsonl.",
)
@click.option(
    "--top",
    metavar="N",
    type=click.IntRange(0),
    default=5,
    show_default=True,
    help="How many of the best classes to give, if the model has labels. 0 gives every score.",
)
@_device
@_precision
@_json
@_common
@_writes
def run(**options: Any) -> None:
    """Run a model on --input, or on its stored example.

    One --input may be a folder, a pattern in quotes, or a .txt file with a text on each line. The
    result then has a row for each file or text. Those that fail are reported and left out.
    """
    from jitney_cli.run import run_model

    run_model(**options)


@cli.command()
@click.argument("old", type=click.Path(path_type=Path, readable=False))
@click.argument("new", type=click.Path(path_type=Path, readable=False))
@_inputs
@click.option(
    "--max-error",
    metavar="E",
    type=click.FloatRange(0, 1e9, min_open=True),
    help="Allow each output a relative error of E on each input.  [default: the same answers]",
)
@_device
@_json
@_common
def compare(**options: Any) -> None:
    """Compare two models' signatures, answers and speed. Exits with 1 if the answers differ.

    The models may have any formats. As for run, one --input may stand for many.
    """
    from jitney_cli.compare import compare_models

    compare_models(**options)


@cli.command()
@_model
@click.argument("output", metavar="OUT.pt", type=click.Path(path_type=Path))
@click.option(
    "--bits",
    type=click.Choice([*"2345678", "ternary"]),
    help="Bits for each weight. With --max-error, the fewest bits to try.",
)
@click.option(
    "--max-error",
    metavar="E",
    type=click.FloatRange(0, min_open=True),
    help="Choose each layer's bits so that the outputs' relative error stays within E.",
)
@click.option(
    "--static",
    is_flag=True,
    help="Fix the activations' scales from the inputs, so that bytes pass between layers.",
)
@_inputs
@click.option(
    "--group-size",
    metavar="N|channel|auto",
    default="auto",
    show_default=True,
    help="How many weights share a scale.",
)
@click.option(
    "--activation-group", default=128, show_default=True, help="How many activations share a scale."
)
@_json
@_common
@_writes
def quantize(**options: Any) -> None:
    """Quantize a model's linear and convolution layers.

    For calibration, give real inputs: one batch, a folder or a pattern. A model with one input
    also takes several of those.
    """
    from jitney_cli.quantize import quantize_model

    quantize_model(**options)


@cli.command()
@_model
@click.argument("output", metavar="OUT.onnx", type=click.Path(path_type=Path))
@_inputs
@click.option("--opset", default=18, type=click.IntRange(14, 23), show_default=True)
@click.option(
    "--target",
    type=click.Choice(["standard", "onnxruntime"]),
    default="standard",
    show_default=True,
    help="onnxruntime allows that runtime's faster operators for quantized layers.",
)
@click.option("--fixed", is_flag=True, help="Fix every dimension at the example's size.")
@_store_example
@click.option(
    "--lowerings",
    metavar="FILE.py",
    multiple=True,
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A Python file that registers lowerings for your operators. May be repeated.",
)
@_json
@_common
@_writes
def export(**options: Any) -> None:
    """Write a model as ONNX, checked against the original.

    Each dimension that the model accepts at other sizes stays free. If --input names some
    dimensions, only those stay free.
    """
    from jitney_cli.export import export_model

    export_model(**options)


@cli.command("compile")
@_model
@click.argument("output", metavar="OUT.jitney", type=click.Path(path_type=Path))
@_inputs
@click.option("--fixed", is_flag=True, help="Fix every dimension at the example's size.")
@_precision
@_json
@_common
@_writes
def compile_(**options: Any) -> None:
    """Write a model as a .jitney file, which runs without torch.

    The file is checked against the original. Its dimensions stay free as for export.
    """
    from jitney_cli.compile import compile_model

    compile_model(**options)


def _numbers(
    context: click.Context, parameter: click.Parameter, text: str | None
) -> list[float] | None:
    try:
        return None if text is None else [float(part) for part in text.split(",")]
    except ValueError:
        raise click.BadParameter("give one number, or three separated by commas") from None


@cli.command()
@_model
@click.argument("output", metavar="OUT.pt", type=click.Path(path_type=Path))
@_inputs
@click.option(
    "--resize",
    metavar="N",
    type=click.IntRange(1, 2**14),
    help="Scale an image's shorter side to N.",
)
@click.option(
    "--crop", metavar="N", type=click.IntRange(1, 2**14), help="Then take an N x N centre crop."
)
@click.option("--mean", metavar="R,G,B", callback=_numbers, help="Subtract from pixels in 0..1.")
@click.option("--std", metavar="R,G,B", callback=_numbers, help="Then divide by this.")
@click.option(
    "--tokenizer",
    metavar="FILE",
    type=click.Path(path_type=Path),
    help="Store this tokenizer.json, so that the model takes text.",
)
@click.option(
    "--pooling",
    type=click.Choice(["mean", "cls", "max", "last"]),
    help="Make one embedding of the tokens' vectors.",
)
@click.option(
    "--normalize/--no-normalize",
    default=None,
    help="Scale embeddings to a length of 1. By default yes, or as the folder says.",
)
@click.option("--max-tokens", metavar="N", type=click.IntRange(8, 2**24), help="The longest text.")
@click.option("--truncate", is_flag=True, help="Cut longer texts instead of refusing them.")
@click.option(
    "--labels",
    metavar="FILE",
    type=click.Path(path_type=Path),
    help="Class names: a .json file, or a text file with one name on each line.",
)
@click.option("--softmax", is_flag=True, help="Turn a classifier's scores into probabilities.")
@_store_example
@_json
@_common
@_writes
def prepare(**options: Any) -> None:
    """Add a signature to a TorchScript file, and optionally preprocessing and labels.

    With --resize, --crop, --mean or --std the new model takes images of any size, and needs no
    --input. For ImageNet: --resize 256 --crop 224 --mean .485,.456,.406 --std .229,.224,.225

    With --tokenizer the new model takes text. MODEL may also be a Hugging Face model's folder,
    which supplies its own tokenizer, pooling, length and labels.
    """
    from jitney_cli.prepare import prepare_model

    prepare_model(**options)


@cli.command()
@_model
@_folder
@_inputs
@optimize_options
@_store_example
@_device
@_json
@_common
@_writes
def optimize(**options: Any) -> None:
    """Find the fastest way to run a model on this machine, with the original's answers.

    It tries TorchScript, ONNX Runtime and AOTInductor, and writes a folder that the other commands
    and jitney.load take in place of the file.
    """
    from jitney_cli.optimize import optimize_model

    optimize_model(**options)


@cli.command()
@click.argument("target", metavar="MODEL|URL")
@_inputs
@bench_options
@_device
@_precision
@_json
@_common
@_writes
def bench(**options: Any) -> None:
    """Measure latency and throughput, of a file or of a model on a server.

    URL is http://HOST:PORT/v2/models/NAME on any server of the Open Inference Protocol. By default
    a file is measured at several batch sizes, and a server at several numbers of connections.
    """
    from jitney_cli.bench import bench_model

    bench_model(**options)


@cli.command()
@_model
@_folder
@click.option("--stages", metavar="N", required=True, type=click.IntRange(1, 256))
@click.option(
    "--by",
    type=click.Choice(["time", "size"]),
    default="time",
    show_default=True,
    help="Balance the stages by their time on the example, or by the size of their weights.",
)
@_inputs
@_store_example
@_json
@_common
@_writes
def split(**options: Any) -> None:
    """Cut a model into stages, which `jitney serve --ray` puts on separate machines."""
    from jitney_cli.split import split_model

    split_model(**options)


@cli.command()
@click.argument("paths", metavar="[PATH]...", nargs=-1, type=click.Path(path_type=Path))
@_inputs
@serve_options
@_device
@_common
def serve(**options: Any) -> None:
    """Serve models over HTTP and gRPC, until Ctrl-C or SIGTERM.

    A PATH is a model file, which is named after its stem, or a repository such as Triton's. Files
    that change are loaded again. For a file with no signature, --input supplies one.

    Each flag can also be set in the file of --config, or in a variable such as JITNEY_GRPC_PORT.
    """
    from jitney_cli.serve import serve_models

    serve_models(**options)


def _show_warning(message: Warning | str, *details: Any, **more: Any) -> None:
    print(f"Warning: {message}", file=sys.stderr)


def main() -> None:
    warnings.showwarning = _show_warning
    cli(prog_name="jitney")
