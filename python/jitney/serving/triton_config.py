"""Reads Triton's ``config.pbtxt``, and gives a model the names and shapes that it declares."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from google.protobuf import json_format, text_format
from tritonclient.grpc import model_config_pb2

from jitney.errors import LoadError
from jitney.model import Model, NameMapping
from jitney.model.formats.datatypes import dtype_of
from jitney.model.formats.labels import read_labels
from jitney.model.signature import Signature, ValueSpec
from jitney.serving.options import QueueOptions

_BACKENDS = {"", "pytorch", "onnxruntime"}
_PLATFORMS = {"", "pytorch_libtorch", "onnxruntime_onnx", "torch_aoti"}
_NUMBER_FIELDS = re.compile(r"dims|shape|versions|.*_microseconds")


class Config:
    """Raises :class:`LoadError` for a setting that would change answers and is not supported."""

    def __init__(self, path: Path) -> None:
        self._folder = path.parent
        self._config = config = model_config_pb2.ModelConfig()
        try:
            text_format.Parse(path.read_text("utf-8-sig"), config)
        except (text_format.ParseError, UnicodeDecodeError) as error:
            raise LoadError(f"{path.name} is not valid: {error}") from None
        if config.name not in ("", self._folder.name):
            raise LoadError(
                f"{path.name} names the model '{config.name}'; give it its folder's name"
            )
        unsupported = {
            f"backend '{config.backend}'": config.backend not in _BACKENDS,
            f"platform '{config.platform}'": config.platform not in _PLATFORMS,
            f"runtime '{config.runtime}'": config.runtime.endswith(".py"),
            "ensemble_scheduling": config.HasField("ensemble_scheduling"),
            "sequence_batching.control_input": config.sequence_batching.control_input,
            "sequence_batching.state": config.sequence_batching.state,
            "model_transaction_policy.decoupled": config.model_transaction_policy.decoupled,
            "batch_input": config.batch_input,
            "batch_output": config.batch_output,
            "model_operations": config.model_operations.op_library_filename,
            "model_repository_agents": config.model_repository_agents.agents,
            "allow_ragged_batch": any(tensor.allow_ragged_batch for tensor in config.input),
            "is_shape_tensor": any(x.is_shape_tensor for x in (*config.input, *config.output)),
        }
        if found := [name for name, used in unsupported.items() if used]:
            raise LoadError(f"{path.name} uses {', '.join(found)}, which jitney does not support")

    @property
    def filename(self) -> str | None:
        name = self._config.default_model_filename
        return _inside(name, "default_model_filename") if name else None

    def choose(self, versions: Sequence[int]) -> list[int]:
        policy = self._config.version_policy
        if policy.HasField("specific"):
            return [version for version in versions if version in policy.specific.versions]
        return sorted(versions)[
            0 if policy.HasField("all") else -(policy.latest.num_versions or 1) :
        ]

    def queue(self, defaults: QueueOptions) -> QueueOptions:
        config = self._config
        policy = config.dynamic_batching.default_queue_policy
        idle = config.sequence_batching.max_sequence_idle_microseconds
        return replace(
            defaults,
            batching=defaults.batching if config.max_batch_size > 0 else False,
            max_batch_size=max(config.max_batch_size, 1),
            max_queue_requests=policy.max_queue_size or defaults.max_queue_requests,
            queue_timeout=policy.default_timeout_microseconds / 1e6 or defaults.queue_timeout,
            sequence_idle=idle / 1e6 or defaults.sequence_idle,
        )

    def apply(self, model: Model) -> Model:
        """Gives the model the config's names and shapes. As in Triton, whatever the config leaves
        out comes from the model."""
        own = model.signature
        if not self._config.input and not self._config.output:
            return model
        sides = [
            self._bind(self._config.input, own.inputs, "input"),
            self._bind(self._config.output, own.outputs, "output"),
        ]
        specs = (tuple(spec for spec, _ in side) for side in sides)
        inputs, outputs = ([mapping for _, mapping in side] for side in sides)
        return model.with_name_mapping(Signature(*specs), inputs, outputs)

    def as_json(self) -> str | None:
        """The JSON for the config route. Triton writes 64-bit numbers without protobuf's quotes."""
        config = self._config
        if not config.input or not config.output:
            return None
        fields = json_format.MessageToDict(config, True, preserving_proto_field_name=True)
        return json.dumps(_unquoted(fields | {"name": self._folder.name}, ""))

    def _bind(
        self, tensors: Sequence[Any], own: Sequence[ValueSpec], side: str
    ) -> list[tuple[ValueSpec, NameMapping]]:
        if not tensors and any(spec.shape is None for spec in own):
            raise LoadError(
                f"config.pbtxt lists no {side}, and the model's file does not describe them"
            )
        if not tensors:
            return [(spec, NameMapping(spec.name)) for spec in own]
        names, whole = [spec.name for spec in own], own[0].type if len(own) == 1 else ""
        by_name = all(tensor.name in names for tensor in tensors) or whole.startswith("Dict")
        bound = []
        for position, tensor in enumerate(tensors):
            numbered = re.fullmatch(r".*__(\d+)", tensor.name)
            index = int(numbered[1]) if numbered else position
            if by_name or f"{names[0].partition('.')[0]}.{tensor.name}" in names:
                target = tensor.name
            elif whole == "List[Tensor]":
                target = f"{names[0]}{'.' if side == 'input' else '_'}{index}"
            elif index < len(names) and (numbered or not self._is_onnx):
                target = names[index]
            else:
                raise LoadError(
                    f"config.pbtxt has the {side} '{tensor.name}', "
                    f"and the model has: {', '.join(names)}"
                )
            batch = [-1] * (self._config.max_batch_size > 0)
            shape = (*batch, *tensor.reshape.shape) if tensor.HasField("reshape") else None
            bound.append((self._spec(tensor), NameMapping(target, shape)))
        return bound

    @property
    def _is_onnx(self) -> bool:
        return "onnx" in self._config.backend + self._config.platform

    def _spec(self, tensor: Any) -> ValueSpec:
        kind = model_config_pb2.DataType.Name(tensor.data_type).removeprefix("TYPE_")
        if kind == "INVALID":
            raise LoadError(f"config.pbtxt gives '{tensor.name}' no data_type")
        dims = [
            size if size >= 0 else f"{tensor.name}_dim{i}" for i, size in enumerate(tensor.dims)
        ]
        labels: tuple[str, ...] = ()
        if name := getattr(tensor, "label_filename", ""):
            file = self._folder / _inside(name, "label_filename")
            empty = file.is_file() and file.stat().st_size == 0  # Triton takes it as no labels.
            labels = () if empty else tuple(read_labels(file))
        return ValueSpec(
            tensor.name,
            "List[str]" if kind == "STRING" else "Tensor",
            dtype_of(kind),
            (*["batch"] * (self._config.max_batch_size > 0), *dims),
            getattr(tensor, "optional", False),
            labels,
        )


def _inside(name: str, setting: str) -> str:
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise LoadError(f"{setting} is '{name}'; it must lie inside the model's folder")
    return name


def _unquoted(value: Any, key: str) -> Any:
    if isinstance(value, dict):
        return {name: _unquoted(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_unquoted(item, key) for item in value]
    return int(value) if isinstance(value, str) and _NUMBER_FIELDS.fullmatch(key) else value
