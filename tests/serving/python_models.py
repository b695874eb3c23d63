"""Helpers for tests of Triton's Python models, ensembles and sequences."""

import textwrap
from pathlib import Path

import numpy as np
import tritonclient.grpc
import tritonclient.http
from support import body_of, request
from tritonclient.utils import np_to_triton_dtype

HEAD = """\
import asyncio, json, os, sys, time
import numpy as np
import triton_python_backend_utils as pb_utils

def read(request, name="x"):
    return pb_utils.get_input_tensor_by_name(request, name).as_numpy()

def reply(**arrays):
    return pb_utils.InferenceResponse([pb_utils.Tensor(*pair) for pair in arrays.items()])

class TritonPythonModel:
"""


def tensors(side, *names, kind="FP32", dims="[-1]", more=""):
    entries = (f'{{ name: "{name}" data_type: TYPE_{kind} dims: {dims} {more} }}' for name in names)
    return f"{side} [{', '.join(entries)}]\n"


X_TO_Y = tensors("input", "x") + tensors("output", "y")


def put_config(folder, config):
    (folder / "1").mkdir(parents=True, exist_ok=True)
    (folder / "config.pbtxt").write_text(config)


def put_python(folder, methods, config=X_TO_Y):
    put_config(folder, f'backend: "python"\n{config}')
    (folder / "1/model.py").write_text(HEAD + textwrap.indent(textwrap.dedent(methods), "    "))


def put_ensemble(folder, head, *steps):
    """Each step is its model, its input_map and its output_map."""

    def entries(field, pairs):
        return " ".join(f'{field} {{ key: "{k}" value: "{v}" }}' for k, v in pairs.items())

    listed = ", ".join(
        f'{{ model_name: "{model}" model_version: -1 '
        f"{entries('input_map', inputs)} {entries('output_map', outputs)} }}"
        for model, inputs, outputs in steps
    )
    put_config(folder, f'platform: "ensemble"\n{head} ensemble_scheduling {{ step [{listed}] }}')


def ask(server, model, parameters=None, **arrays):
    """The outputs' data by name, or else the status and the error."""
    arrays = {n: np.asarray(a, "f") if isinstance(a, list) else a for n, a in arrays.items()}
    status, reply = request(server, f"/v2/models/{model}/infer", body_of(parameters, **arrays))
    if status != 200:
        return status, reply["error"]
    return {output["name"]: output["data"] for output in reply["outputs"]}


def infer(client, model, arrays, outputs=None, **options):
    """With either of tritonclient's clients."""
    is_http = isinstance(client, tritonclient.http.InferenceServerClient)
    module = tritonclient.http if is_http else tritonclient.grpc
    inputs = [
        module.InferInput(name, a.shape, np_to_triton_dtype(a.dtype)).set_data_from_numpy(a)
        for name, a in arrays.items()
    ]
    wanted = outputs and [module.InferRequestedOutput(name) for name in outputs]
    return client.infer(model, inputs, outputs=wanted, **options)


def statistics(server, model):
    return request(server, f"/v2/models/{model}/stats")[1]["model_stats"][0]


def is_running(process):
    try:
        return Path(f"/proc/{int(process)}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False
