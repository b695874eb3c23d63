"""Makes TorchServe's archives with its own archiver, and sends requests as its clients do."""

import io
import json
import textwrap

import httpx
import skimage.data
import torch
from model_archiver import ModelArchiver, ModelArchiverConfig
from PIL import Image
from torch import nn

LABELS = {str(index): ["id", f"class {index}"] for index in range(10)}


def put_archive(store, name, handler, model=None, files=(), version="1.0", form="default", **more):
    """`files` has texts by name. Of those, model.py and config.yaml have their usual roles."""
    work, files = store / f".{name}-{version}", dict(files)
    work.mkdir(parents=True, exist_ok=True)
    for file, text in files.items():
        (work / file).write_text(textwrap.dedent(text))
    if isinstance(model, torch.jit.ScriptModule):
        model.save(work / "model.pt")
    elif model is not None:
        torch.save(model.state_dict(), work / "model.pt")
    roles = {"model_file": "model.py", "config_file": "config.yaml"}
    extra = [str(work / file) for file in files if file not in (handler, *roles.values())]
    ModelArchiver.generate_model_archive(
        ModelArchiverConfig(
            model_name=name,
            version=version,
            handler=str(work / handler) if ".py" in handler else handler,
            serialized_file=None if model is None else str(work / "model.pt"),
            extra_files=",".join(extra) or None,
            export_path=str(store),
            archive_format=form,
            force=True,
            **{role: str(work / file) for role, file in roles.items() if file in files},
            **more,
        )
    )


def call(server, method, path, **options):
    """`server` has a port, or is one."""
    url = f"http://127.0.0.1:{getattr(server, 'port', server)}{path}"
    return httpx.request(method, url, timeout=60, trust_env=False, verify=False, **options)


def predict(server, model, **options):
    return call(server, "POST", f"/predictions/{model}", **options)


def photo(name="chelsea", turned=False, kind="JPEG"):
    image = Image.fromarray(getattr(skimage.data, name)())
    file = io.BytesIO()
    (image.transpose(Image.Transpose.ROTATE_90) if turned else image).save(file, kind)
    return file.getvalue()


def classifier():
    torch.manual_seed(0)
    layers = (
        nn.Conv2d(3, 8, 5, 4),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(4),
        nn.Flatten(),
        nn.Linear(128, 10),
    )
    return nn.Sequential(*layers).eval()


class Segmenter(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.Conv2d(3, 4, 8, 8)

    def forward(self, x):
        return {"out": self.layer(x)}


class Detector(nn.Module):
    """Finds each channel's mean, with the picture's size as its box."""

    def forward(self, x) -> list[dict[str, torch.Tensor]]:
        box = torch.tensor([0.0, 0.0, float(x.shape[3]), float(x.shape[2])]).repeat(3, 1)
        return [{"boxes": box, "labels": torch.arange(3), "scores": x[0].mean((1, 2))}]


ONE_WORKER = {"config.yaml": "minWorkers: 1\nmaxWorkers: 1"}
LABELLED = {"index_to_name.json": json.dumps(LABELS), **ONE_WORKER}

# Tells what it was given. The header Do makes it do something else.
MIRROR = """
    import os

    def handle(data, context):
        if data is None:
            return None
        order = context.get_request_header(0, "Do")
        if order == "raise":
            raise KeyError(data)
        if order == "refuse":
            from ts.utils.util import PredictionException
            raise PredictionException("not today", 418)
        if order == "status":
            context.set_response_status(202, "Accepted", 0)
            context.set_response_content_type(0, "text/csv")
            context.set_response_header(0, "X-Note", str(data[0]["body"]))
        if order == "stream":
            from ts.handler_utils.utils import send_intermediate_predict_response
            send_intermediate_predict_response(["a"], context.request_ids, "", 200, context)
        if order == "crash":
            os._exit(1)
        others = {"text": ["é"], "bytes": [b"\\0\\xff"], "none": None, "two": [1, 2], "set": [{1}]}
        others["process"] = [os.getpid()]
        return others.get(order, [{name: repr(v) for name, v in row.items()} for row in data])
"""

# As TorchServe's manual has it: only the steps before and after the model are the user's.
DERIVED = """
    import torch
    from ts.torch_handler.base_handler import BaseHandler

    class Handler(BaseHandler):
        def preprocess(self, data):
            self.context.metrics.add_counter("Rows", len(data))
            return torch.tensor([row["body"] for row in data]) * self.model_yaml_config["scale"]
"""
