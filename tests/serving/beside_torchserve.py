"""Sends the same requests to jitney and to TorchServe, in a namespace that has only loopback."""

import base64
import sys
from contextlib import ExitStack
from pathlib import Path

import torch
from servers.isolation import isolate
from servers.load import started
from serving import archives
from serving.archives import LABELLED, ONE_WORKER, call, photo, put_archive
from support import JITNEY, ROOT, eventually

OURS, THEIRS = 8000, 8080
JSON, TEXT = {"Content-Type": "application/json"}, {"Content-Type": "text/plain"}


def own_handlers(store):
    """Returns the models, and the requests."""
    put_archive(store, "mirror", "handler.py", files={"handler.py": archives.MIRROR, **ONE_WORKER})
    files = {"handler.py": archives.DERIVED, "config.yaml": "scale: 2\nminWorkers: 1"}
    put_archive(store, "script", "handler.py", torch.jit.script(torch.nn.Linear(2, 3)), files)
    files["model.py"] = (
        "import torch\nclass Net(torch.nn.Linear):\n  def __init__(s): super().__init__(2, 3)"
    )
    put_archive(store, "eager", "handler.py", torch.nn.Linear(2, 3), files)
    bodies = [
        {},
        {"content": b"\xff\0"},
        {"json": {"a": [1, None]}},
        {"content": "{", "headers": JSON},
        {"content": "[1]", "headers": {"Content-Type": "application/json; charset=utf-8"}},
        {"content": "é", "headers": TEXT},
        {"data": {"a": "1 &é", "b": "2"}},
        {
            "data": {"a": "1"},
            "files": {"f": ("f", b"[2]", "application/json"), "g": ("g", b"\r\n-")},
        },
        {"files": {"t": ("t.txt", "é".encode(), "text/plain")}},
    ]
    orders = "text", "bytes", "raise", "refuse", "status", "none", "two", "set"
    return ["mirror", "script", "eager"], [
        *(("mirror", body) for body in bodies),
        *(("mirror", {"json": "a", "headers": {"Do": order}}) for order in orders),
        *(
            (name, {"json": [0.5, -1.0]})
            for name in ("script", "eager", "eager/1.0", "eager/2", "absent")
        ),
    ]


def built_in_handlers(store):
    models = {
        "image_classifier": archives.classifier(),
        "image_segmenter": archives.Segmenter(),
        "object_detector": archives.Detector(),
    }
    for name, model in models.items():
        put_archive(store, name, name, torch.jit.script(model), LABELLED)
    bodies = [
        {"content": photo()},
        {"content": photo("coffee", turned=True, kind="PNG")},
        {"files": {"data": ("a.jpg", photo("astronaut"))}},
        {"content": base64.b64encode(photo()), "headers": TEXT},
    ]
    return list(models), [(name, body) for name in models for body in bodies]


def assert_same(ours, theirs):
    """Numbers may differ as the engine's do from torch's."""
    if isinstance(theirs, float):
        assert abs(ours - theirs) <= 1e-5 * max(1, abs(theirs)), (ours, theirs)
    elif isinstance(theirs, dict):
        assert_same(list(ours.items()), list(theirs.items()))
    elif isinstance(theirs, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    else:
        assert ours == theirs, (ours, theirs)


def gist(reply):
    try:
        body = reply.json()
    except ValueError:
        body = reply.content
    if reply.is_error:
        return reply.status_code, body["code"], body["type"], body["message"]
    return reply.status_code, reply.headers.get("content-type"), reply.headers.get("x-note"), body


def main(kind, folder):
    isolate()
    torch.manual_seed(0)
    store = Path(folder, "store")
    models, requests = {"own": own_handlers, "built_in": built_in_handlers}[kind](store)
    for work in list(store.glob(".*")):  # TorchServe would take these for models.
        work.rename(store.parent / work.name)
    commands = {
        THEIRS: [
            sys.executable,
            ROOT / "benchmarks/servers/original.py",
            "torchserve",
            store,
            THEIRS,
        ],
        OURS: [*JITNEY, "serve", store, *["--allow-native-code"] * (kind == "own")],
    }
    with ExitStack() as stack:
        for port, command in commands.items():
            stack.enter_context(
                started(command, f"http://127.0.0.1:{port}/ping", None, seconds=300)
            )
        for name in models:
            eventually(
                lambda n=name: '"READY"' in call(THEIRS + 1, "GET", f"/models/{n}").text, 300
            )
        for name, options in requests:
            replies = (
                call(port, "POST", f"/predictions/{name}", **options) for port in (OURS, THEIRS)
            )
            assert_same(*map(gist, replies))
        assert call(OURS, "GET", "/ping").text == call(THEIRS, "GET", "/ping").text
        assert_same(*(call(port, "GET", "/models").json() for port in (OURS, THEIRS + 1)))
        ours, theirs = (
            call(p, "GET", f"/models/{models[0]}").json()[0] for p in (OURS, THEIRS + 1)
        )
        for key in ("modelName", "modelVersion", "modelUrl", "runtime", "minWorkers", "maxWorkers"):
            assert_same(ours[key], theirs[key])
        assert ours["workers"][0].keys() == theirs["workers"][0].keys()
    print(len(requests), "passed")


if __name__ == "__main__":
    main(*sys.argv[1:])
