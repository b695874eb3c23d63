"""jitney's own `base_handler`, `image_classifier`, `image_segmenter` and `object_detector`."""

import importlib
import json
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import jitney
import torch

from jitney_worker.events import Refusal
from jitney_worker.torchserve import detection_operators, pictures
from jitney_worker.torchserve.bodies import Failure
from jitney_worker.torchserve.context import Context
from jitney_worker.torchserve.loading import only_class_in

_TOP_CLASSES = 5
_LOWEST_SCORE = 0.5


class BuiltInHandler:
    """Unlike TorchServe's, it fails only the request that has a bad picture, and it merges requests
    only where a check shows that this changes no answer."""

    def __init__(self, setup: dict[str, Any]) -> None:
        # Pillow warns about malformed metadata, with which clients could flood the log.
        warnings.filterwarnings("ignore", module=r"PIL\.")
        model, folder = setup["manifest"]["model"], Path(setup["folder"])
        self._name, self._max_pixels = model["handler"], setup["max_image_pixels"]
        self._labels = _read_labels(folder / "index_to_name.json")
        self._device = "cpu" if setup["gpu"] is None else f"cuda:{setup['gpu']}"
        jitney.set_thread_budget(setup["threads"])
        weights = folder / model["serializedFile"] if model.get("serializedFile") else None
        self._takes_list = self._batches = False
        if model.get("modelFile"):
            self._model: Any = _load_eager(model["modelFile"], weights).to(self._device).eval()
        elif weights:
            detection_operators.register_unless_installed()
            try:
                self._model = jitney.load(weights, self._device, allow_native_code=False)
            except jitney.LoadError as error:
                raise Refusal(str(error).replace(f"{folder}/", "")) from None
            first = self._model.signature.inputs[:1]
            self._takes_list = any(s.type == "List[Tensor]" or s.name.endswith(".0") for s in first)
            self._batches = bool(first) and self._check_batches(setup["batch_size"])
        else:
            raise Refusal(f"the handler {self._name} needs a serializedFile in the archive")

    def _check_batches(self, size: int) -> bool:
        """Warms the model up, and returns whether a picture's answer is the same in a batch."""
        signature = self._model.signature
        if self._name not in ("image_classifier", "image_segmenter") or self._takes_list:
            return False
        spec = replace(signature.inputs[0], dtype="float32", shape=("batch", *pictures.SHAPE))
        example = {spec.name: torch.randn(1, *pictures.SHAPE, generator=torch.manual_seed(0))}
        model = self._model.with_signature(replace(signature, inputs=(spec,)), example)
        with jitney.Batcher(model, max_batch_size=size) as batcher:
            return batcher.batches

    def handle(self, data: list[dict[str, Any]], context: Context) -> list[Any]:
        answers = [
            Failure(501, "jitney's built-in handlers do not support explanations")
            if context.get_request_header(index, "explain") == "True"
            else self._read(row.get("data") or row.get("body"))
            for index, row in enumerate(data)
        ]
        rows = {i: row for i, row in enumerate(answers) if isinstance(row, torch.Tensor)}
        together = [i for i, row in rows.items() if self._batches and row.shape == pictures.SHAPE]
        for group in (together, *([i] for i in rows if i not in together)):
            for index, answer in zip(group, self._answer([rows[i] for i in group]), strict=True):
                answers[index] = answer
        return answers

    def _read(self, value: Any) -> torch.Tensor | Failure:
        if not value:
            return Failure(400, "send the input as the body, or as the form's field 'data'")
        try:
            if self._name != "base_handler":
                return pictures.tensor_for(value, self._name != "object_detector", self._max_pixels)
            is_text = isinstance(value, str | bytes | bytearray)
            return torch.as_tensor(json.loads(value) if is_text else value)
        except MemoryError:
            raise
        except Exception as error:  # Each of Pillow's decoders fails in its own way.
            kind = "a JSON array of numbers" if self._name == "base_handler" else "a usable picture"
            reason = "its format is unknown" if "cannot identify" in str(error) else error
            return Failure(400, f"the input is not {kind}: {reason}")

    def _answer(self, rows: list[torch.Tensor]) -> list[Any]:
        if not rows:
            return []
        try:
            with torch.inference_mode():
                batch = torch.stack(rows).to(self._device)
                result = self._model(list(batch) if self._takes_list else batch)
        except jitney.InputError as error:
            if len(rows) == 1:
                return [Failure(400, str(error))]
            return [answer for row in rows for answer in self._answer([row])]
        return [getattr(self, f"_{self._name}")(result, row) for row in range(len(rows))]

    def _label(self, index: int) -> str:
        return str(index) if self._labels is None else self._labels.get(str(index), str(index))

    def _base_handler(self, result: torch.Tensor, row: int) -> Any:
        return result[row].tolist()

    def _image_classifier(self, scores: torch.Tensor, row: int) -> dict[str, float]:
        best = scores[row].softmax(0).topk(min(_TOP_CLASSES, scores.shape[1]))
        return dict(zip(map(self._label, best.indices.tolist()), best.values.tolist(), strict=True))

    def _image_segmenter(self, result: Any, row: int) -> str:
        """Each pixel's class and probability. Indenting this much JSON would take too long."""
        best = (result["out"] if isinstance(result, dict) else result)[row].softmax(0).max(0)
        return json.dumps(
            torch.stack([best.indices.to(best.values.dtype), best.values], 2).tolist()
        )

    def _object_detector(self, result: Any, row: int) -> list[dict[str, Any]]:
        # A scripted detector of torchvision's returns its losses too.
        found = (result[1] if isinstance(result, tuple) else result)[row]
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
    except ValueError as error:
        raise Refusal(f"{path.name} is not valid JSON: {error}") from None
    except (AttributeError, IndexError):
        raise Refusal(f'{path.name} must be a JSON object such as {{"0": "cat"}}') from None
