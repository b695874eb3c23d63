"""The options of `jitney optimize` and `jitney bench`."""

from pathlib import Path

import click

from jitney_cli.options import COUNT, DELAY, SECONDS, THREADS, CommaSeparated, combine, option

_POSITIVE = click.FloatRange(0, 1e9, min_open=True)

optimize_options = combine(
    option(
        "--goal",
        click.Choice(["latency", "throughput"]),
        "latency",
        "latency times the example alone; throughput fills every core with batches.",
    ),
    click.option("--p99", metavar="MS", type=_POSITIVE, help="The highest p99 latency to accept."),
    click.option(
        "--max-error",
        metavar="E",
        type=_POSITIVE,
        help="Also try quantized models, and accept a relative error of up to E in the outputs.",
    ),
    option("--time-limit", SECONDS, 300.0, "Time to build and check each candidate."),
    click.option(
        "--skip",
        type=click.Choice(["torchscript", "onnx", "aotinductor"]),
        multiple=True,
        help="A candidate not to try. May be repeated.",
    ),
)

bench_options = combine(
    option("--batch-size batch_sizes", CommaSeparated(COUNT), None, "Batch sizes to measure."),
    option(
        "--concurrency", CommaSeparated(THREADS), None, "Calls at once: threads, or connections."
    ),
    option(
        "--rate rates",
        CommaSeparated(click.FloatRange(0.1, 1e9)),
        None,
        "Target calls a second. Latency then counts from each call's scheduled time.",
    ),
    option("--duration seconds", SECONDS, 3.0, "How long each measurement lasts."),
    option("--warm-up", DELAY, 0.5, "Warm-up time before each measurement."),
    click.option("--profile", is_flag=True, help="List a file's time by operator."),
    click.option(
        "--plot",
        metavar="FILE.png",
        type=click.Path(path_type=Path),
        help="Draw latency against throughput.",
    ),
    option("--threads", THREADS, None, "Threads to run a file with.  [default: all cores]"),
    click.option(
        "--optimize/--no-optimize",
        default=True,
        help="Rewrite a TorchScript graph for speed on loading.  [default: on]",
    ),
    click.option(
        "--header",
        "headers",
        metavar="'NAME: VALUE'",
        multiple=True,
        help="An HTTP header to send to a URL. May be repeated.",
    ),
    option(
        "--encoding",
        click.Choice(["auto", "json", "binary"]),
        "auto",
        "How tensors are sent to a URL. auto sends large ones as binary.",
    ),
    option("--timeout", SECONDS, 60.0, "How long a request to a URL may take."),
)
