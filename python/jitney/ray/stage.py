"""A pipeline's stages, each in a deployment of its own."""

import threading
import time
from collections.abc import Sequence
from typing import Any

from ray.exceptions import ActorDiedError, ActorUnavailableError, ObjectLostError

from jitney.errors import Error, InputError
from jitney.model import Model, load
from jitney.model.backends.pipeline import Wire, from_wire, to_wire
from jitney.ray.plan import Plan

#: What a call raises when its replica, or that one's node, has gone.
LOST = (ActorDiedError, ActorUnavailableError, ObjectLostError)
#: A request that has outlived this many replicas may be what ends them.
MAX_DEATHS = 3
# A version that has been replaced and unused for so long is freed.
_LINGER_SECONDS = 10


class Stage:
    """A call names its file by digest, so that it never meets stages of two versions."""

    def __init__(self, plan: Plan, model: str, index: int) -> None:
        self._plan = plan
        self._folder, self._libraries = plan.settle(self)
        self._turn, self._loading = threading.Lock(), threading.Lock()
        self._models: dict[str, Model] = {}
        self._used: dict[str, float] = {}
        for file, digest in (plan.files.release() or {}).get(model, {}).items():
            if file.endswith(f"/stage_{index}.pt"):
                self._model(digest)

    def run(self, digest: str, given: Wire | str) -> Wire | str:
        """A string is the reason for a failure, which later stages hand on."""
        if isinstance(given, str):
            return given
        try:
            model, values = self._model(digest), from_wire(given)
            with self._turn:
                return to_wire(model(*values))
        except Error as error:
            return str(error).rpartition(" failed: ")[2]

    def check_health(self) -> None:
        """Ray calls this every few seconds."""
        for digest, used in sorted(self._used.items(), key=lambda item: item[1])[:-1]:
            if time.monotonic() - used > _LINGER_SECONDS:
                self._models.pop(digest, None)
                del self._used[digest]

    def _model(self, digest: str) -> Model:
        if (model := self._models.get(digest)) is None:
            with self._loading:
                if (model := self._models.get(digest)) is None:
                    plan = self._plan
                    file = plan.files.download(digest, self._folder / "stage.pt")
                    model = load(file, plan.device, self._libraries, optimize=plan.optimize)
                    self._models[digest] = model
                    file.unlink()
        self._used[digest] = time.monotonic()
        return model


def through_stages(
    handles: Sequence[Any], digests: Sequence[str], seconds: float, batches: list[Wire]
) -> list[Wire]:
    """Sends all the micro-batches at once, so that the stages work on different ones. Ray takes
    each stage's result straight to the next."""
    deadline, deaths = time.monotonic() + seconds, 0
    while True:
        pending: list[Any] = batches
        try:
            for handle, digest in zip(handles, digests, strict=False):
                pending = [handle.run.remote(digest, batch) for batch in pending]
            results = [p.result(timeout_s=max(deadline - time.monotonic(), 0)) for p in pending]
            break
        except LOST as error:
            deaths += isinstance(error, ActorDiedError)
            if deaths > MAX_DEATHS:
                raise Error(f"a stage's replica ended {deaths} times on it") from None
            time.sleep(0.1)
        except TimeoutError:
            for response in pending:
                response.cancel()
            raise Error(f"the stages gave no answer in {seconds:g} s") from None
    if failure := next((result for result in results if isinstance(result, str)), None):
        raise InputError(failure)
    return results
