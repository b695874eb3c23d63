"""Loads a `TritonPythonModel`, and turns the server's orders into its calls."""

import asyncio
import importlib
import inspect
import sys
from pathlib import Path
from typing import Any

import numpy as np

from jitney_worker import events
from jitney_worker.triton import requests, utils
from jitney_worker.triton.config import ModelConfig
from jitney_worker.triton.errors import TritonError, status_of
from jitney_worker.triton.requests import InferenceRequest, InferenceResponse
from jitney_worker.triton.tensors import Tensor

# For each tensor with a `reshape`: the shape that it has, and the one that it gets.
_Reshapes = dict[str, tuple[list[int], list[int]]]


class TritonBackend:
    NO_MEMORY = 500

    def __init__(self, setup: dict[str, Any]) -> None:
        self._loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self._loop)
        arguments = setup["arguments"]
        model_class = _import_model(Path(setup["file"]), Path(arguments["model_repository"]))
        config = ModelConfig(arguments["model_config"])
        if hasattr(model_class, "auto_complete_config"):
            config = model_class.auto_complete_config(config)
            if not isinstance(config, ModelConfig):
                raise events.Refusal("auto_complete_config() must return the config that it gets")
        self._read(config.as_dict())
        if setup["instances"] == 1:
            requests.lone_model = arguments["model_name"]
        self._model = model_class()
        if hasattr(self._model, "initialize"):
            self._model.initialize(arguments | {"model_config": str(config)})
        self.greeting: dict[str, Any] = {"config": str(config)}
        if hasattr(self._model, "is_ready"):
            self.greeting["has_readiness"] = True

    def _read(self, config: dict[str, Any]) -> None:
        if utils.using_decoupled_model_transaction_policy(config):
            raise events.Refusal("it is a decoupled model, which jitney does not support")
        sequences = config.get("sequence_batching", {})
        self._outputs = [output["name"] for output in config["output"]]
        self._outputs += [state["output_name"] for state in sequences.get("state", ())]
        self._controls = {c["name"]: c["control"][0] for c in sequences.get("control_input", ())}
        batch = [-1] * (config["max_batch_size"] > 0)
        self._input_shapes, outputs = (
            {
                tensor["name"]: (batch + tensor["dims"], batch + tensor["reshape"]["shape"])
                for tensor in config[side]
                if "reshape" in tensor
            }
            for side in ("input", "output")
        )
        self._output_shapes = {name: (inner, outer) for name, (outer, inner) in outputs.items()}

    def _result_of(self, returned: Any) -> Any:
        return (
            self._loop.run_until_complete(returned) if inspect.isawaitable(returned) else returned
        )

    def is_ready(self) -> bool:
        try:
            return self._result_of(self._model.is_ready()) is True
        except Exception as error:
            events.log_exception("is_ready()", error)
            return False

    def finalize(self) -> None:
        if hasattr(self._model, "finalize"):
            self._model.finalize()

    def execute(self, received: list[Any]) -> list[dict[str, Any]]:
        try:
            batch = [
                InferenceRequest._received(
                    index,
                    _reshaped([Tensor(*pair) for pair in inputs], self._input_shapes),
                    name,
                    parameters,
                    wanted or self._outputs,
                )
                for index, (inputs, name, parameters, wanted, _) in enumerate(received)
            ]
            slots = [request[-1] for request in received]
            if slots[0] is not None:
                batch = self._in_slots(dict(zip(slots, batch, strict=True)))
            count = len(batch)
            responses = self._result_of(self._model.execute(batch))
            if not isinstance(responses, list) or len(responses) != count:
                raise TypeError(f"execute() must return a list of {count} responses")
            if slots[0] is not None:
                responses = [responses[slot] for slot in slots]
            return [self._describe(response) for response in responses]
        except MemoryError:
            raise
        except Exception as error:
            events.log_exception("execute()", error)
            return [{"status": 500, "error": events.describe(error)}] * len(received)

    def _in_slots(self, taken: dict[int, InferenceRequest]) -> list[InferenceRequest]:
        """A slot without a request gets one of zeros, whose control inputs are all false."""

        def blank(tensor: Tensor) -> Tensor:
            control = self._controls.get(tensor.label, {})
            pairs = (values for key, values in control.items() if key.endswith("_false_true"))
            nothing = b"" if tensor.array.dtype == object else 0
            value = next((pair[0] for pair in pairs if pair), nothing)
            return Tensor(tensor.label, np.full_like(tensor.array, value))

        sample = next(iter(taken.values())).inputs()
        return [
            taken.get(slot)
            or InferenceRequest._received(None, [*map(blank, sample)], "", "", self._outputs)
            for slot in range(max(taken) + 1)
        ]

    def _describe(self, response: InferenceResponse) -> dict[str, Any]:
        if not isinstance(response, InferenceResponse):
            raise TypeError("each response of execute() must be an InferenceResponse")
        if (error := response.error()) is not None:
            error = error if isinstance(error, TritonError) else TritonError(str(error))
            return {"status": status_of(error), "error": error.message()}
        tensors = [t for t in response.output_tensors() if t.label in self._outputs]
        return {"outputs": _reshaped(tensors, self._output_shapes)}


def _import_model(file: Path, folder: Path) -> Any:
    """As a module of the package that its version's folder is, so that relative imports work."""
    sys.modules["triton_python_backend_utils"] = utils
    sys.dont_write_bytecode = True  # New files in its folder would reload the model.
    sys.path[:0] = [str(folder)]
    sys.path.append(str(file.parent))
    module = importlib.import_module(".".join(file.relative_to(folder).with_suffix("").parts))
    if not hasattr(getattr(module, "TritonPythonModel", None), "execute"):
        raise events.Refusal(f"{file.name} needs a class TritonPythonModel, with execute()")
    return module.TritonPythonModel


def _reshaped(tensors: list[Tensor], shapes: _Reshapes) -> list[Tensor]:
    def reshape(tensor: Tensor) -> Tensor:
        before, after = shapes[tensor.label]
        free = (size for size, dim in zip(tensor.array.shape, before, strict=True) if dim == -1)
        return Tensor(
            tensor.label, tensor.array.reshape([next(free) if d == -1 else d for d in after])
        )

    return [reshape(t) if t.label in shapes else t for t in tensors] if shapes else tensors
