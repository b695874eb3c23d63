"""Prepares a TorchServe archive to be served."""

import json
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
import yaml

from jitney._native import thread_budget
from jitney.errors import LoadError
from jitney.model.signature import Signature, ValueSpec
from jitney.serving import archives
from jitney.serving.archive_names import version_of
from jitney.serving.blueprint import Blueprint, Prepared
from jitney.serving.instances import MAX_INSTANCES, require_permission, start_instances
from jitney.serving.layout import inside
from jitney.serving.service import Service

_BUILT_IN = ("base_handler", "image_classifier", "image_segmenter", "object_detector")
_MERGING, _BATCH_SIZE = ("image_classifier", "image_segmenter"), 8
_UNSUPPORTED = (
    "sequenceBatching",
    "continuousBatching",
    "parallelType",
    "asyncCommunication",
    "torchrun",
)
_LIMITS = {
    "minWorkers": MAX_INSTANCES,
    "batchSize": 1 << 20,
    "responseTimeout": 1 << 31,
    "startupTimeout": 1 << 31,
    "jobQueueSize": 1 << 31,
}
_MAX_YAML_BYTES = 1 << 20
_SIGNATURE = Signature(
    (ValueSpec("body", "List[str]", None, (1,)),),
    (ValueSpec("prediction", "List[str]", None, (1,)),),
)


def prepare_archive(
    name: str, path: Path, service: Service, allows_code: bool, overrides: Mapping[str, int]
) -> Prepared:
    """``overrides`` take the place of the settings in the archive's YAML file."""
    scratch = tempfile.mkdtemp(prefix="jitney-archive-")
    try:
        folder = archives.unpack(path, Path(scratch), service.options.max_archive_bytes)
        manifest = archives.read_manifest(folder)
        is_built_in = _check_code(manifest, folder, allows_code)
        settings = _read_settings(manifest["model"], folder, overrides)
        workers = settings.get("minWorkers") or thread_budget() // service.threads_per_worker
        # TorchServe's default is 1, which a user's handler may count on.
        merges = is_built_in and manifest["model"]["handler"] in _MERGING
        batch_size = settings.get("batchSize") or (_BATCH_SIZE if merges else 1)
        setup = {
            "backend": "torchserve",
            "name": name,
            "folder": str(folder),
            "manifest": manifest,
            "is_built_in": is_built_in,
            "runs_own_code": not is_built_in or bool(manifest["model"].get("modelFile")),
            "batch_size": batch_size,
            "max_image_pixels": service.options.max_image_pixels,
            "server_version": version("jitney"),
        }
        gpus = 0 if settings.get("deviceType") == "cpu" else torch.cuda.device_count()
        setups = [setup | {"gpu": i % gpus if gpus else None} for i in range(workers)]
        instances = start_instances(service, name, setups, settings.get("startupTimeout"), scratch)
    except BaseException:
        shutil.rmtree(scratch, ignore_errors=True)
        raise
    defaults = service.options
    queue = replace(
        defaults,
        batching=defaults.batching is not False,
        max_batch_size=batch_size,
        max_queue_requests=settings.get("jobQueueSize") or defaults.max_queue_requests,
        run_timeout=settings.get("responseTimeout") or defaults.run_timeout,
    )
    description = {
        "modelVersion": version_of(manifest),
        "modelUrl": path.name,
        "runtime": "python",
        "minWorkers": workers,
        "maxWorkers": workers,
        "maxBatchDelay": 0,
        "responseTimeout": round(queue.run_timeout),
        "loadedAtStartup": not overrides,
    }
    config = {"name": name, "platform": "torchserve", "max_batch_size": 0} | {
        side: [{"name": specs[0].name, "data_type": "TYPE_STRING", "dims": [1]}]
        for side, specs in (("input", _SIGNATURE.inputs), ("output", _SIGNATURE.outputs))
    }
    blueprint = Blueprint(
        "torchserve", _SIGNATURE, instances=instances, archive=json.dumps(description)
    )
    return Prepared(blueprint, queue, json.dumps(config))


def _check_code(manifest: dict[str, Any], folder: Path, allows_code: bool) -> bool:
    """Returns whether jitney has the handler itself."""
    model = manifest["model"]
    if (runtime := manifest.get("runtime", "python")) not in ("python", "python3"):
        raise LoadError(f"its runtime is {runtime!r}, and jitney supports only Python handlers")
    for key in ("serializedFile", "modelFile", "configFile"):
        if model.get(key) and not (folder / inside(model[key], key)).exists():
            raise LoadError(f"the archive does not hold its {key}, '{model[key]}'")
    # TorchServe prefers a file of that name in the archive, and only its BaseHandler reads a .so.
    is_built_in = (
        model["handler"] in _BUILT_IN
        and not (folder / f"{model['handler']}.py").exists()
        and not (model.get("serializedFile") or "").endswith(".so")
    )
    if not is_built_in:
        require_permission(allows_code, f"its handler '{model['handler']}'")
    if model.get("modelFile"):
        require_permission(allows_code, f"its model '{model['modelFile']}'")
    return is_built_in


def _read_settings(
    model: dict[str, Any], folder: Path, overrides: Mapping[str, int]
) -> dict[str, Any]:
    settings: Any = {}
    if name := model.get("configFile"):
        if (folder / name).stat().st_size > _MAX_YAML_BYTES:
            raise LoadError(f"{name} is larger than 1 MiB")
        try:
            settings = yaml.safe_load((folder / name).read_bytes()) or {}
        except (yaml.YAMLError, ValueError, RecursionError) as error:
            raise LoadError(f"{name} is not valid YAML: {error}") from None
        if not isinstance(settings, dict):
            raise LoadError(f"{name} must hold settings such as 'batchSize: 4'")
    if used := [key for key in _UNSUPPORTED if settings.get(key)]:
        raise LoadError(f"{name} uses {', '.join(used)}, which jitney does not support")
    settings |= overrides
    for key, most in _LIMITS.items():
        value = settings.get(key) or 0
        if type(value) is not int or not 0 <= value <= most:
            raise LoadError(f"{key} must be a whole number from 0 to {most}")
    return settings
