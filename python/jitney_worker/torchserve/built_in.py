"""jitney's own `base_handler`, `image_classifier`, `image_segmenter` and `object_detector`."""

import importlib
import json
import warnings
from pathlib import Path
from typing import Any

import jitney
import torch

from jitney_worker.events import Refusal
from jitney_worker.torchserve import pictures
from jitney_worker.torchserve.bodies import Failure
from jitney_worker.torchserve.context import Context
from jitney_worker.torchserve.loading import only_class_in

_TOP_CLASSES = 5
_LOWEST_SCORE = 0.5


class BuiltInHandler:
    """Unlike TorchServe's, it answers each request of a batch by itself, so that a bad picture
    fails only its own request."""

    def __init__(self, setup: dict[str, Any]) -> None:
        # Pillow warns about malformed metadata, with which clients could flood the log.
        warnings.filterwarnings("ignore", module=r"PIL\.")
        model, folder = setup["manifest"]["model"], Path(setup["folder"])
        self._name, self._max_pixels = model["handler"], setup["max_image_pixels"]
        self._labels = _read_labels(folder / "index_to_name.json")
        self._device = "cpu" if setup["gpu"] is None else f"cuda:{setup['gpu']}"
        jitney.set_thread_budget(setup["threads"])
        weights = folder / model["serializedFile"] if model.get("serializedFile") else None
        self._takes_list = False
        if model.get("modelFile"):
            self._model: Any = _load_eager(model["modelFile"], weights).to(self._device).eval()
        elif weights:
            self._model = jitney.load(
                weights, self._device, allow_native_code=setup["runs_own_code"]
            )
            first = self._model.signature.inputs[:1]
            self._takes_list = any(s.type == "List[Tensor]" or s.name.endswith(".0") for s in first)
            self._warm_up()
        else:
            raise Refusal(f"the handler {self._name} needs a serializedFile in the archive")

    def _warm_up(self) -> None:
        """The first calls compile the model, and check that against the original."""
        if self._name in ("image_classifier", "image_segmenter"):
            for _ in range(3):
                try:
                    self._run(torch.randn(3, 224, 224))
                except jitney.InputError:
                    return  # Clients may send it tensors of another size.

    def handle(self, data: list[dict[str, Any]], context: Context) -> list[Any]:
        return [
            Failure(501, "jitney's built-in handlers do not support explanations")
            if context.get_request_header(index, "explain") == "True"
            else self._answer(row.get("data") or row.get("body"))
            for index, row in enumerate(data)
        ]

    def _answer(self, value: Any) -> Any:
        if not value:
            return Failure(400, "send the input as the body, or as the form's field 'data'")
        try:
            if self._name == "base_handler":
                is_text = isinstance(value, str | bytes | bytearray)
                row = torch.as_tensor(json.loads(value) if is_text else value)
            else:
                row = pictures.tensor_for(value, self._name != "object_detector", self._max_pixels)
        except MemoryError:
            raise
        except Exception as error:  # Each of Pillow's decoders fails in its own way.
            kind = "a JSON array of numbers" if self._name == "base_handler" else "a usable picture"
            reason = "its format is unknown" if "cannot identify" in str(error) else error
            return Failure(400, f"the input is not {kind}: {reason}")
        try:
            result = self._run(row)
        except jitney.InputError as error:
            return Failure(400, str(error))
        return getattr(self, f"_{self._name}")(result)

    def _run(self, row: torch.Tensor) -> Any:
        if isinstance(self._model, jitney.Model):
            return self._model.stream()([row] if self._takes_list else row[None])
        with torch.inference_mode():
            return self._model(row[None].to(self._device))

    def _label(self, index: int) -> str:
        return str(index) if self._labels is None else self._labels.get(str(index), str(index))

    def _base_handler(self, result: torch.Tensor) -> Any:
        return result.tolist()[0]

    def _image_classifier(self, scores: torch.Tensor) -> dict[str, float]:
        best = scores.softmax(1)[0].topk(min(_TOP_CLASSES, scores.shape[1]))
        return dict(zip(map(self._label, best.indices.tolist()), best.values.tolist(), strict=True))

    def _image_segmenter(self, result: Any) -> str:
        """Each pixel's class and probability. Indenting this much JSON would take too long."""
        best = (result["out"] if isinstance(result, dict) else result).softmax(1)[0].max(0)
        return json.dumps(
            torch.stack([best.indices.to(best.values.dtype), best.values], 2).tolist()
        )

    def _object_detector(self, result: Any) -> list[dict[str, Any]]:
        # A scripted detector of torchvision's returns its losses too.
        found = (result[1] if isinstance(result, tuple) else result)[0]
        columns = (found[key].tolist() for key in ("labels", "boxes", "scores"))
        return [
            {self._label(index): box, "score": score}
            for index, box, score in zip(*columns, strict=True)
            if score >= _LOWEST_SCORE
        ]


def _load_eager(file: str, weights: Path | None) -> torch.nn.Module:
    module = only_class_in(importlib.import_module(file.partition(".")[0]))()
    if weights:
        module.load_state_dict(torch.load(weights, map_location="cpu"))
    return module


def _read_labels(path: Path) -> dict[str, str] | None:
    if not path.is_file():
        return None
    try:
        labels = json.loads(path.read_bytes())
        if isinstance(names := labels.get("object_type_names"), list):
            return {str(index): str(name) for index, name in enumerate(names)}
        return {
            key: str(name[-1] if isinstance(name, list) else name) for key, name in labels.items()
        }
    except (ValueError, AttributeError, IndexError):
        raise Refusal(f'{path.name} must be a JSON object such as {{"0": "cat"}}') from None
