"""jitney serve"""

import tempfile
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import click
import jitney
import torch
from jitney.quantization import quantize_file
from jitney.serving import ModelSettings, OnDemand, Repository, layout
from jitney.serving.archives import is_archive
from jitney.serving.process import raise_open_file_limit, serve_until_signal

from jitney_cli.announcing import Announcer, print_address
from jitney_cli.configuration import ModelTables
from jitney_cli.display import describe_precision, measured_on
from jitney_cli.inputs import inputs_for, with_inputs

_BATCHING = {"auto": None, "on": True, "off": False}
_TORCHSERVE_PORTS = {"inference_port": 8080, "management_port": 8081, "metrics_port": 8082}


@dataclass(frozen=True)
class _Opener:
    """Opens a model's file as the flags, or its table in the configuration, say."""

    specs: Sequence[str]
    op_libraries: Sequence[str]
    method: str | None
    optimize: bool
    device: str
    precision: str
    announcer: Announcer

    def __call__(self, path: Path, **settings: Any) -> jitney.Model:
        if self.device != "cpu":  # It overrides a config's KIND_GPU.
            settings["device"] = self.device
        settings |= {"op_libraries": self.op_libraries, "method": self.method}
        if self.precision == "int8":
            jitney.load(path, optimize=False, **settings)  # Refuses a file that is not trusted.
            with tempfile.TemporaryDirectory() as folder:
                self._quantize(path, quantized := Path(folder, "model.pt"))
                model = jitney.load(quantized, optimize=self.optimize, **settings)
        else:
            model = jitney.load(path, optimize=self.optimize, precision=self.precision, **settings)
        model = with_inputs(model, self.specs) if self.specs else model
        if text := describe_precision(model):
            self.announcer.note(f"'{path}' {text}")
        return model

    def _quantize(self, source: Path, target: Path) -> None:
        sample = inputs_for(source, self.specs, self.op_libraries, self.method)
        report = quantize_file(
            source,
            target,
            8,
            samples=[sample.values] if self.specs else [],
            generated=sample.generated,
            op_libraries=self.op_libraries,
            method=self.method,
        )
        error = "an error that could not be measured without --input"
        if report.measured_on:
            error = f"a relative error of {report.error:.2g}. {measured_on(report.measured_on)}"
        self.announcer.note(f"'{source}' runs in 8 bits, with {error}")


def serve_models(
    paths: Sequence[Path],
    models: ModelTables,
    threads: int | None,
    watch: float,
    drain_delay: float,
    ray: str | None,
    **options: Any,
) -> None:
    paths, announcer = layout.local_paths(paths), Announcer()
    opener = _Opener(**_take_opener_settings(options), announcer=announcer)
    _check_paths(paths, models, bool(opener.specs))
    on_demand = OnDemand(options.pop("unload_after"), options.pop("max_models_mb") << 20)
    if not (loads_on_demand := options.pop("load_on_demand")) and on_demand != OnDemand():
        raise click.UsageError("--unload-after and --max-models-mb need --load-on-demand")
    scaling = {key: options.pop(key) for key in ("replicas", "cpus", "gpus")}
    if ray is None and scaling != {"replicas": "1", "cpus": None, "gpus": 0}:
        raise click.UsageError("--replicas, --cpus-per-replica and --gpus-per-replica need --ray")
    if options.pop("torchserve_ports"):
        options |= {key: port for key, port in _TORCHSERVE_PORTS.items() if options[key] is None}
    if ray is not None:
        _check_for_ray(
            {
                "--threads; use --cpus-per-replica": threads,
                "--device; use --gpus-per-replica": opener.device != "cpu",
                "--allow-model-control": options.pop("allow_control"),
                "TorchServe's ports": any(options[key] is not None for key in _TORCHSERVE_PORTS),
                "--load-on-demand": loads_on_demand,
                "--precision; serve what `jitney quantize` or `optimize` wrote": opener.precision
                != "saved",
                "settings for single models; use config.pbtxt": models,
            }
        )
    if threads is not None:
        jitney.set_thread_budget(threads)
        torch.set_num_threads(threads)
    raise_open_file_limit(options["max_connections"])
    for name in ("body", "tensor", "queue", "archive"):
        options[f"max_{name}_bytes"] = options.pop(f"max_{name}_mb") << 20
    options["batching"] = _BATCHING[options["batching"]]
    if ray is not None:
        from jitney_cli.serve_on_ray import serve_on_ray

        options |= {key: getattr(opener, key) for key in ("op_libraries", "method", "optimize")}
        serve_on_ray(
            ray, paths, opener.specs, watch=watch, drain_delay=drain_delay, **scaling | options
        )
        return

    def on_start(server: jitney.Server) -> None:
        announcer.begin(server)
        print_address(server.url, f"{jitney.cpu_capability()} kernels", server.grpc_port)

    # Pillow warns about malformed metadata, with which clients could flood the log.
    warnings.filterwarnings("ignore", module=r"PIL\.")
    repository = Repository(
        paths,
        models={name: _settings_of(table, opener) for name, table in models.items()},
        on_demand=on_demand if loads_on_demand else None,
        announce=announcer,
        load=opener,
        load_now=False,
        **options,
    )
    serve_until_signal(repository, watch, drain_delay, on_start)


def _take_opener_settings(settings: dict[str, Any]) -> dict[str, Any]:
    return {f.name: settings.pop(f.name) for f in fields(_Opener) if f.name in settings}


def _settings_of(table: dict[str, Any], opener: _Opener) -> ModelSettings:
    queue = dict(table)
    path, opener = queue.pop("path", None), replace(opener, **_take_opener_settings(queue))
    if "batching" in queue:
        queue["batching"] = _BATCHING[queue["batching"]]
    return ModelSettings(path, opener, queue)


def _check_paths(paths: Sequence[Path], models: ModelTables, has_inputs: bool) -> None:
    everything = [*paths, *(table["path"] for table in models.values() if "path" in table)]
    if not everything:
        raise click.UsageError("give a PATH to serve, here or as 'paths' in the file of --config")
    if has_inputs and (len(everything) > 1 or everything[0].is_dir()):
        raise click.UsageError(
            "--input describes one model; serve its file alone, or set 'input' in its table in the "
            "file of --config"
        )
    stems = [path.stem for path in paths if not path.is_dir() and not is_archive(path)]
    if twice := [stem for stem in stems if stems.count(stem) > 1]:
        raise click.UsageError(f"two models would be named '{twice[0]}'; rename one file")


def _check_for_ray(unsupported: dict[str, object]) -> None:
    for feature, is_used in unsupported.items():
        if is_used:
            raise click.UsageError(f"--ray does not support {feature}")
