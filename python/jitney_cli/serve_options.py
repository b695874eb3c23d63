"""The options of `jitney serve`."""

import click

from jitney_cli.options import COUNT, DELAY, MEGABYTES, PORT, SECONDS, THREADS, option, together

_SHARE = click.FloatRange(0, 4096)

serve_options = together(
    option("--host", str, "127.0.0.1", "The address to listen on."),
    option("--port", PORT, 8000, "0 picks one."),
    option("--grpc-port", PORT, None, "Serve gRPC too."),
    option("--api-key", str, None, "Require it of clients. Better set JITNEY_API_KEY."),
    click.option(
        "--allow-origin",
        "allow_origins",
        metavar="ORIGIN",
        multiple=True,
        help="Accept web pages from this origin, and its host as the Host header. Repeats.",
    ),
    click.option(
        "--allow-model-control",
        "allow_control",
        is_flag=True,
        help="Let clients load and unload the repository's models.",
    ),
    click.option("--allow-native-code", is_flag=True, help="Load .pt2 files from repositories."),
    option("--watch", DELAY, 1.0, "How often to look for changed files; 0 for never."),
    click.option(
        "--optimize/--no-optimize",
        default=True,
        help="Off, TorchScript runs its graph as it is.  [default: on]",
    ),
    option("--threads", THREADS, None, "For all models.  [default: the cores]"),
    option(
        "--workers", THREADS, None, "Batches that run at once.  [default: threads / 4, at least 2]"
    ),
    option(
        "--batching",
        click.Choice(["auto", "on", "off"]),
        "auto",
        "auto batches where a check finds it safe.",
    ),
    option("--max-batch-size", COUNT, 64, "In rows."),
    option("--max-queue-requests", COUNT, 1024, "For each model. More get 503."),
    option("--max-queue-mb", MEGABYTES, 1024, "For all models. More get 503."),
    option("--queue-timeout", SECONDS, 60.0, "How long a request may wait."),
    option("--max-sequences", COUNT, 1024, "For each stateful model."),
    option("--sequence-idle", SECONDS, 60.0, "A sequence that is idle for longer ends."),
    option("--max-body-mb", MEGABYTES, 64, "After decompression too."),
    option("--max-tensor-mb", MEGABYTES, 256, "A request's tensors together."),
    option("--max-image-pixels", COUNT, 50_000_000, "Of an uploaded picture."),
    option("--max-json-depth", click.IntRange(1, 256), 32, "How deep JSON may nest."),
    option("--max-connections", COUNT, 10_000, "More get 429."),
    option("--io-timeout timeout", SECONDS, 60.0, "For a request to arrive or a reply to leave."),
    option("--drain-delay", DELAY, 0.0, "How long to go on serving, unready, after SIGTERM."),
    option("--shutdown-timeout", DELAY, 30.0, "How long accepted requests then have to start."),
    option(
        "--log-requests",
        click.Choice(["none", "failures", "all"]),
        "failures",
        "Which get a line on stderr. Only all logs messages that may quote a request.",
    ),
    click.option(
        "--ray",
        metavar="[ADDRESS]",
        is_flag=False,
        flag_value="local",
        help="Run on Ray Serve: on the cluster at ADDRESS, or on a new one here. Put PATH first.",
    ),
    option("--replicas", str, "1", "With --ray: N, or MIN:MAX to follow the load."),
    option(
        "--cpus-per-replica cpus", _SHARE, None, "[default: 1; on a new cluster, all shared out]"
    ),
    option("--gpus-per-replica gpus", _SHARE, 0, "With any, the models run on them."),
    option("--log-format", click.Choice(["text", "json"]), "text", "Of the lines on stderr."),
)
