"""Prepares the three kinds of model in a Triton repository: a file, Python, and an ensemble."""

import json
from dataclasses import replace
from pathlib import Path

import torch

from jitney.errors import LoadError
from jitney.model import Model
from jitney.serving.blueprint import Blueprint, Prepared
from jitney.serving.instances import MAX_INSTANCES, start_instances
from jitney.serving.service import Service
from jitney.serving.triton_config import Config

# Triton's default. A sequence that a client has left must not hold an instance's slot for long.
_SLOT_IDLE_SECONDS = 1.0


def prepare_file(model: Model, config: Config, service: Service) -> Prepared:
    model, queue = config.apply(model), config.queue(service.options)
    if not config.has_sequence_inputs:
        return Prepared(model, queue, config.as_json())
    blueprint = Blueprint("", config.signature(), model=model, sequences=config.sequence_inputs())
    return Prepared(blueprint, queue, config.as_json())


def prepare_ensemble(config: Config, service: Service) -> Prepared:
    blueprint = Blueprint("ensemble", config.signature(), steps=config.steps)
    return Prepared(blueprint, config.queue(service.options), config.as_json())


def prepare_python(
    name: str, version: int, file: Path, config: Config, service: Service
) -> Prepared:
    if "EXECUTION_ENV_PATH" in config.message.parameters:
        service.log(
            "warning", "EXECUTION_ENV_PATH is ignored; it runs in the server's Python", name
        )
    config.complete_for_python(file.name)
    arguments = {
        "model_config": config.as_json(),
        "model_repository": str(config.folder.absolute()),
        "model_name": name,
        "model_version": str(version),
    }
    setups = [
        {"backend": "triton", "file": str(file.absolute()), "arguments": arguments | placement}
        for placement in _placements(name, config, service)
    ]
    instances = start_instances(service, name, setups)
    try:
        config = config.replaced_by(json.loads(instances.greeting())["config"])
        message, queue = config.message, config.queue(service.options)
        has_sequences = message.HasField("sequence_batching")
        blueprint = Blueprint(
            "python",
            config.signature(),
            instances=instances,
            sequences=config.sequence_inputs() if has_sequences else None,
            ragged=[tensor.name for tensor in message.input if tensor.allow_ragged_batch],
        )
    except Exception:
        instances.stop()
        raise
    # As in Triton, a model that did not ask for batches may count on getting one request.
    batches = message.max_batch_size > 0 and (has_sequences or message.HasField("dynamic_batching"))
    queue = replace(queue, batching=batches and queue.batching is not False)
    if has_sequences and not message.sequence_batching.max_sequence_idle_microseconds:
        queue = replace(queue, sequence_idle=_SLOT_IDLE_SECONDS)
    return Prepared(blueprint, queue, config.as_json())


def _placements(name: str, config: Config, service: Service) -> list[dict[str, str]]:
    """What `initialize` learns of each instance."""
    gpus = range(torch.cuda.device_count())
    if config.wants_gpu and not gpus:
        service.log("warning", "config.pbtxt asks for KIND_GPU, but torch finds no GPU", name)
    placements: list[dict[str, str]] = []
    for group in config.message.instance_group:
        on_gpu = bool(gpus) and group.kind in (group.KIND_GPU, group.KIND_AUTO)
        devices = (group.gpus or gpus) if on_gpu else [0]
        if not 0 < group.count * len(devices) <= MAX_INSTANCES - len(placements):
            raise LoadError(f"instance_group must ask for 1 to {MAX_INSTANCES} instances")
        kind = "MODEL" if group.kind == group.KIND_MODEL else "GPU" if on_gpu else "CPU"
        placements += [
            {
                "model_instance_name": f"{group.name}_{index}",
                "model_instance_kind": kind,
                "model_instance_device_id": str(device),
            }
            for index in range(group.count)
            for device in devices
        ]
    return placements
