"""The options of `jitney serve`."""

from pathlib import Path

import click

from jitney_cli.configuration import read_settings
from jitney_cli.options import COUNT, DELAY, MEGABYTES, PORT, SECONDS, THREADS, combine, option

_SHARE = click.FloatRange(0, 4096)

serve_options = combine(
    click.option(
        "--config",
        "models",
        metavar="FILE.toml",
        type=click.Path(path_type=Path, readable=False),
        envvar="JITNEY_CONFIG",
        is_eager=True,
        callback=read_settings,
        help="Read settings from this file: any flag's, and those of single models.",
    ),
    option("--host", str, "127.0.0.1", "The address to listen on."),
    option("--port", PORT, 8000, "The HTTP port. 0 picks a free one."),
    option("--grpc-port", PORT, None, "Also serve gRPC, on this port."),
    option("--inference-port", PORT, None, "Also serve TorchServe's inference routes here."),
    option("--management-port", PORT, None, "Also serve TorchServe's management routes here."),
    option("--metrics-port", PORT, None, "Also serve /metrics here."),
    click.option(
        "--torchserve-ports", is_flag=True, help="Set those three to 8080, 8081 and 8082."
    ),
    option(
        "--api-key", str, None, "A key that clients must send. Setting JITNEY_API_KEY is safer."
    ),
    click.option(
        "--allow-origin",
        "allow_origins",
        metavar="ORIGIN",
        multiple=True,
        help="Accept web pages from this origin, and its host as the Host header. May be repeated.",
    ),
    click.option(
        "--allow-model-control",
        "allow_control",
        is_flag=True,
        help="Let clients load and unload the repository's models.",
    ),
    click.option(
        "--allow-native-code",
        is_flag=True,
        help="Run Python models and handlers, and load .pt2 files from repositories.",
    ),
    option("--start-timeout", SECONDS, 600.0, "How long a Python model may take to load."),
    option(
        "--max-archive-mb", MEGABYTES, 8192, "The most that a TorchServe archive may unpack to."
    ),
    click.option(
        "--strict-readiness/--no-strict-readiness",
        default=True,
        help="Report not ready while a model has failed since the start.  [default: on]",
    ),
    option("--watch", DELAY, 1.0, "How often to check for changed files; 0 for never."),
    click.option(
        "--optimize/--no-optimize",
        default=True,
        help="Rewrite TorchScript graphs for speed on loading.  [default: on]",
    ),
    option(
        "--precision",
        click.Choice(["saved", "bfloat16", "int8"]),
        "saved",
        "Run TorchScript models in bfloat16, or quantize them as they load, and log the error.",
    ),
    click.option("--load-on-demand", is_flag=True, help="Load each model on its first request."),
    option(
        "--unload-after", SECONDS, 600.0, "With --load-on-demand: how long an idle model stays."
    ),
    option("--max-models-mb", MEGABYTES, 4096, "With --load-on-demand: memory for all models."),
    option("--threads", THREADS, None, "Threads that all models share.  [default: all cores]"),
    option(
        "--workers", THREADS, None, "Batches that run at once.  [default: threads / 4, at least 2]"
    ),
    option(
        "--batching",
        click.Choice(["auto", "on", "off"]),
        "auto",
        "auto batches a model's requests if a check finds that safe.",
    ),
    option("--max-batch-size", COUNT, 64, "The most rows in one batch."),
    option("--max-queue-requests", COUNT, 1024, "Queued requests for each model. More get 503."),
    option("--max-queue-mb", MEGABYTES, 1024, "Memory for requests and replies. More gets 503."),
    option("--queue-timeout", SECONDS, 60.0, "How long a request may wait in the queue."),
    option("--run-timeout", SECONDS, 60.0, "How long a model's call may run. Then it gets 504."),
    option("--max-sequences", COUNT, 1024, "Open sequences for each stateful model."),
    option("--sequence-idle", SECONDS, 60.0, "How long an idle sequence keeps its state."),
    option("--max-body-mb", MEGABYTES, 64, "The largest body, also after decompression."),
    option("--max-tensor-mb", MEGABYTES, 256, "The total size of a request's tensors."),
    option("--max-image-pixels", COUNT, 50_000_000, "The most pixels in an uploaded image."),
    option("--max-json-depth", click.IntRange(1, 256), 32, "How deep JSON may nest."),
    option("--max-connections", COUNT, 10_000, "Open connections. More get 429."),
    option("--io-timeout timeout", SECONDS, 60.0, "Time to receive a request or send a reply."),
    option(
        "--drain-delay",
        DELAY,
        0.0,
        "How long to keep serving after SIGTERM, while reporting not ready.",
    ),
    option("--shutdown-timeout", DELAY, 30.0, "How long requests have to finish at shutdown."),
    option(
        "--log-requests",
        click.Choice(["none", "failures", "all"]),
        "failures",
        "Which requests are logged. Only all includes messages, which may quote a request's data.",
    ),
    click.option(
        "--ray",
        metavar="[ADDRESS]",
        is_flag=False,
        flag_value="local",
        help="Run on Ray Serve: on the cluster at ADDRESS, or on a new one here. Put PATH first.",
    ),
    option("--replicas", str, "1", "With --ray: N, or MIN:MAX to autoscale."),
    option(
        "--cpus-per-replica cpus",
        _SHARE,
        None,
        "With --ray.  [default: 1; on a new cluster, an equal share of all cores]",
    ),
    option("--gpus-per-replica gpus", _SHARE, 0, "With --ray. If above 0, models run on cuda."),
    option(
        "--log-format", click.Choice(["text", "json"]), "text", "The format of the log on stderr."
    ),
)
