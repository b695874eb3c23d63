"""The options of `jitney optimize` and `jitney bench`."""

from pathlib import Path

import click

from jitney_cli.options import COUNT, DELAY, SECONDS, THREADS, Several, option, together

_POSITIVE = click.FloatRange(0, 1e9, min_open=True)

optimize_options = together(
    option(
        "--goal",
        click.Choice(["latency", "throughput"]),
        "latency",
        "latency times the example alone; throughput fills every core with batches.",
    ),
    click.option("--p99", metavar="MS", type=_POSITIVE, help="A bound on the latency's p99."),
    click.option(
        "--max-error",
        metavar="E",
        type=_POSITIVE,
        help="Try quantized models too, whose outputs' relative error is within E.",
    ),
    option("--time-limit", SECONDS, 300.0, "For building and checking each candidate."),
    click.option(
        "--skip",
        type=click.Choice(["torchscript", "onnx", "aotinductor"]),
        multiple=True,
        help="Do not try it. Repeats.",
    ),
)

bench_options = together(
    option("--batch-size batch_sizes", Several(COUNT), None, "Rows of a call."),
    option("--concurrency", Several(THREADS), None, "Threads or connections."),
    option(
        "--rate rates",
        Several(click.FloatRange(0.1, 1e9)),
        None,
        "Calls a second. Latency then counts from the time that a call was due.",
    ),
    option("--duration seconds", SECONDS, 3.0, "Of each row."),
    option("--warm-up", DELAY, 0.5, "Before each row."),
    click.option("--profile", is_flag=True, help="List a file's time by operator."),
    click.option(
        "--plot",
        metavar="FILE.png",
        type=click.Path(path_type=Path),
        help="Draw latency against throughput.",
    ),
    option("--threads", THREADS, None, "For a file.  [default: the cores]"),
    click.option(
        "--optimize/--no-optimize", default=True, help="Off, a file's graph runs as it is."
    ),
    click.option(
        "--header", "headers", metavar="'NAME: VALUE'", multiple=True, help="For a URL. Repeats."
    ),
    option(
        "--encoding",
        click.Choice(["auto", "json", "binary"]),
        "auto",
        "For a URL. auto sends large tensors as binary.",
    ),
    option("--timeout", SECONDS, 60.0, "For a request to a URL."),
)
