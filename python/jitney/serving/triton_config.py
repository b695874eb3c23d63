"""Reads Triton's ``config.pbtxt``, and gives a model the names and shapes that it declares."""

import json
import re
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
from jitney.serving import triton_sequences
from jitney.serving.blueprint import SequenceInputs, Step
from jitney.serving.layout import CONFIG, inside
from jitney.serving.options import QueueOptions
from jitney.serving.triton_names import pytorch_targets

_BACKENDS = {"", "pytorch", "onnxruntime", "python"}
_PLATFORMS = {"", "pytorch_libtorch", "libtorch", "onnxruntime_onnx", "torch_aoti", "ensemble"}
_NUMBER_FIELDS = re.compile(r"dims|shape|versions|model_version|.*_microseconds")
_NO_LIMIT = 1e9  # Seconds.


class Config:
    """Raises :class:`LoadError` for a setting that would change answers and is not supported."""

    def __init__(self, folder: Path, message: Any = None) -> None:
        self.folder = folder
        self.message = config = _read(folder / CONFIG) if message is None else message
        if config.name not in ("", folder.name):
            raise LoadError(f"{CONFIG} names the model '{config.name}'; give it its folder's name")
        tensors = (*config.input, *config.output)
        unsupported = {
            f"backend '{config.backend}'": config.backend not in _BACKENDS,
            f"platform '{config.platform}'": config.platform not in _PLATFORMS,
            f"runtime '{config.runtime}'": config.runtime.endswith(".py"),
            "sequence_batching.iterative_sequence": config.sequence_batching.iterative_sequence,
            "reshape in an ensemble": self.is_ensemble
            and any(x.HasField("reshape") for x in tensors),
            "model_transaction_policy.decoupled": config.model_transaction_policy.decoupled,
            "batch_input": config.batch_input,
            "batch_output": config.batch_output,
            "model_operations": config.model_operations.op_library_filename,
            "model_repository_agents": config.model_repository_agents.agents,
            "allow_ragged_batch": config.backend != "python"
            and any(tensor.allow_ragged_batch for tensor in config.input),
            "is_shape_tensor": any(x.is_shape_tensor for x in tensors),
        }
        if found := [name for name, used in unsupported.items() if used]:
            raise LoadError(f"{CONFIG} uses {', '.join(found)}, which jitney does not support")
        if self.is_ensemble != bool(config.ensemble_scheduling.step):
            raise LoadError(f'an ensemble needs both platform: "ensemble" and steps in {CONFIG}')

    @property
    def is_ensemble(self) -> bool:
        return self.message.platform == "ensemble"

    @property
    def steps(self) -> list[Step]:
        """A step without a version takes the latest, although Triton would look for version 0."""
        return [
            Step(
                step.model_name,
                step.model_version if step.model_version > 0 else None,
                sorted(step.input_map.items()),
                sorted(step.output_map.items()),
            )
            for step in self.message.ensemble_scheduling.step
        ]

    @property
    def has_sequence_inputs(self) -> bool:
        batching = self.message.sequence_batching
        return bool(batching.control_input or batching.state)

    def sequence_inputs(self) -> SequenceInputs:
        return triton_sequences.sequence_inputs(self.message, self.folder)

    def signature(self) -> Signature:
        """What clients see, where the config alone must tell that."""

        def nested(spec: ValueSpec) -> ValueSpec:
            rank = len(spec.shape or ())
            return spec if spec.dtype else replace(spec, type=f"{'List[' * rank}str{']' * rank}")

        sides = self.message.input, self.message.output
        if not sides[1]:
            raise LoadError(
                f"the model needs its outputs listed in {CONFIG}, or in auto_complete_config()"
            )
        for tensor in (*sides[0], *sides[1]):
            if not tensor.dims and not self.message.max_batch_size:
                raise LoadError(f"{CONFIG} gives '{tensor.name}' no dims")
        return Signature(*(tuple(nested(self._spec(t)) for t in side) for side in sides))

    def complete_for_python(self, file_name: str) -> None:
        """Fills in what Triton would have, since the model's code can read it."""
        config = self.message
        config.backend, config.default_model_filename = "python", file_name
        if not config.instance_group:
            config.instance_group.add()
        for index, group in enumerate(config.instance_group):
            group.name, group.count = group.name or f"{self.folder.name}_{index}", group.count or 1

    def replaced_by(self, completed: str) -> "Config":
        """Takes the JSON that a Python model's ``auto_complete_config`` has made."""
        try:
            return Config(self.folder, json_format.Parse(completed, model_config_pb2.ModelConfig()))
        except json_format.ParseError as error:
            raise LoadError(f"auto_complete_config() gave an invalid config: {error}") from None

    @property
    def file_names(self) -> list[str]:
        """The names that the model's file may have. Empty if the config leaves that open."""
        config = self.message
        if config.default_model_filename:
            return [inside(config.default_model_filename, "default_model_filename")]
        if config.backend == "python":
            return ["model.py"]
        if self._is_onnx:
            return ["model.onnx"]
        if config.platform == "torch_aoti":
            return ["model.pt2"]
        return ["model.pt", "model.pt2"] if config.backend or config.platform else []

    @property
    def wants_gpu(self) -> bool:
        kind = model_config_pb2.ModelInstanceGroup.KIND_GPU
        return any(group.kind == kind for group in self.message.instance_group)

    def choose(self, newest_first: list[int]) -> tuple[list[int], int]:
        """Returns the versions that may be served, and how many of them to serve."""
        policy = self.message.version_policy
        if policy.HasField("specific"):
            return [n for n in newest_first if n in policy.specific.versions], len(newest_first)
        return newest_first, len(newest_first) if policy.HasField(
            "all"
        ) else policy.latest.num_versions or 1

    def queue(self, defaults: QueueOptions) -> QueueOptions:
        config = self.message
        policy = config.dynamic_batching.default_queue_policy
        idle = config.sequence_batching.max_sequence_idle_microseconds
        timeout = policy.default_timeout_microseconds / 1e6
        if not timeout:
            has_policy = config.dynamic_batching.HasField("default_queue_policy")
            timeout = _NO_LIMIT if has_policy else defaults.queue_timeout
        queue = replace(
            defaults,
            max_queue_requests=policy.max_queue_size or defaults.max_queue_requests,
            queue_timeout=min(timeout, _NO_LIMIT),
            allow_timeout_override=policy.allow_timeout_override,
            delay_on_timeout=policy.timeout_action == policy.DELAY,
            sequence_idle=min(idle / 1e6, _NO_LIMIT) or defaults.sequence_idle,
        )
        if config.max_batch_size > 0:
            return replace(queue, max_batch_size=config.max_batch_size)
        # Without any tensors, a max_batch_size of 0 only means that it was left out too.
        return (
            replace(queue, batching=False, max_batch_size=1)
            if config.input or config.output
            else queue
        )

    def apply(self, model: Model) -> Model:
        """Gives the model the config's names and shapes. As in Triton, whatever the config leaves
        out comes from the model."""
        if not self.message.input and not self.message.output:
            return model
        sides = [self._bind(model, "input"), self._bind(model, "output")]
        specs = (tuple(spec for spec, _ in side) for side in sides)
        inputs, outputs = ([mapping for _, mapping in side] for side in sides)
        return model.with_name_mapping(Signature(*specs), inputs, outputs)

    def as_json(self) -> str:
        """The JSON for the config route. Triton writes 64-bit numbers without protobuf's quotes."""
        fields = json_format.MessageToDict(self.message, True, preserving_proto_field_name=True)
        return json.dumps(_unquoted(fields | {"name": self.folder.name}, ""))

    def _bind(self, model: Model, side: str) -> list[tuple[ValueSpec, NameMapping]]:
        tensors, own = getattr(self.message, side), getattr(model.signature, f"{side}s")
        if self.has_sequence_inputs:
            tensors = [*tensors, *triton_sequences.added_tensors(self.message, side)]
        if not tensors and any(spec.shape is None for spec in own):
            raise LoadError(
                f"config.pbtxt lists no {side}, and the model's file does not describe them"
            )
        if not tensors:
            return [(spec, NameMapping(spec.name)) for spec in own]
        names, by_name = [tensor.name for tensor in tensors], {spec.name: spec for spec in own}
        # An optional input of an ONNX file may be one of its weights, which no signature lists.
        weights = [
            t.name for t in tensors if model.info.format == "onnx" and getattr(t, "optional", False)
        ]
        has_names = model.info.format == "onnx" and (
            self._is_onnx or {*names} <= {*by_name, *weights}
        )
        targets = names if has_names else pytorch_targets(names, own, side)
        bound = []
        for tensor, target in zip(tensors, targets, strict=True):
            if target is None or (has_names and target not in by_name and target not in weights):
                raise LoadError(
                    f"config.pbtxt has the {side} '{tensor.name}', "
                    f"and the model has: {', '.join(by_name)}"
                )
            spec, inner = self._spec(tensor), by_name.get(target)
            if inner and spec.type == "List[str]" and inner.type.startswith("List[List["):
                spec = replace(spec, type=inner.type)
            bound.append((spec, NameMapping(target, self._inner_shape(tensor, inner))))
        return bound

    def _inner_shape(self, tensor: Any, inner: ValueSpec | None) -> tuple[int, ...] | None:
        """The shape that the model uses, if it differs from the one that clients send."""
        batch = [-1] * (self.message.max_batch_size > 0)
        if tensor.HasField("reshape"):
            return (*batch, *tensor.reshape.shape)
        # A config cannot give a tensor no dimensions.
        is_scalar = inner is not None and inner.shape == () and [*batch, *tensor.dims] == [1]
        return () if is_scalar else None

    @property
    def _is_onnx(self) -> bool:
        return "onnx" in self.message.backend + self.message.platform

    def _spec(self, tensor: Any) -> ValueSpec:
        kind = model_config_pb2.DataType.Name(tensor.data_type).removeprefix("TYPE_")
        if kind == "INVALID":
            raise LoadError(f"config.pbtxt gives '{tensor.name}' no data_type")
        dims = [
            size if size >= 0 else f"{tensor.name}_dim{i}" for i, size in enumerate(tensor.dims)
        ]
        labels: tuple[str, ...] = ()
        if name := getattr(tensor, "label_filename", ""):
            file = self.folder / inside(name, "label_filename")
            empty = file.is_file() and file.stat().st_size == 0  # Triton takes it as no labels.
            labels = () if empty else tuple(read_labels(file))
        return ValueSpec(
            tensor.name,
            "List[str]" if kind == "STRING" else "Tensor",
            dtype_of(kind),
            (*["batch"] * (self.message.max_batch_size > 0), *dims),
            getattr(tensor, "optional", False),
            labels,
        )


def _read(path: Path) -> Any:
    message = model_config_pb2.ModelConfig()
    try:
        return text_format.Parse(path.read_text("utf-8-sig"), message) if path.exists() else message
    except (text_format.ParseError, UnicodeDecodeError) as error:
        raise LoadError(f"{path.name} is not valid: {error}") from None


def _unquoted(value: Any, key: str) -> Any:
    if isinstance(value, dict):
        return {name: _unquoted(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_unquoted(item, key) for item in value]
    return int(value) if isinstance(value, str) and _NUMBER_FIELDS.fullmatch(key) else value
