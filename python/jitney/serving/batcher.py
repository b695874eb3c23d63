"""Merges calls from many threads or tasks into batches."""

import asyncio
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any, Self

from jitney._native import native
from jitney.model import Model, require_model
from jitney.serving.closing import closer
from jitney.serving.options import QueueOptions


class Batcher:
    """Runs calls to one model on threads of its own. It never waits for a batch to fill: an idle
    worker takes all the calls that are waiting and fit together.

    Inputs are read in place, so they must stay unchanged until the answer comes. A full queue
    raises :class:`Overloaded`. A call whose future is cancelled while it waits is dropped.

    Args:
        workers: Batches that run at once; they share the thread budget equally.
        options: The other fields of :class:`QueueOptions`.
    """

    def __init__(
        self, model: Model, max_batch_size: int = 32, *, workers: int | None = None, **options: Any
    ) -> None:
        self._model = require_model(model, "the model")
        queue = QueueOptions.of(options | {"max_batch_size": max_batch_size})
        self._batcher = native.Batcher(model._handle, queue, workers)
        self._close = closer(self, self._batcher.close)

    @property
    def batches(self) -> bool:
        return self._batcher.batches()

    @property
    def reason(self) -> str:
        """Why it batches, or why not."""
        return self._batcher.reason()

    def submit(self, /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Takes the model's own arguments. The future has its own result."""
        return self._submit(self._model.name_inputs(*args, **kwargs), named=False)

    async def run(self, /, *args: Any, **kwargs: Any) -> Any:
        return await asyncio.wrap_future(self.submit(*args, **kwargs))

    def infer(
        self,
        inputs: Mapping[str, Any],
        *,
        timeout: float | None = None,
        sequence: str | int | None = None,
        start: bool = False,
        end: bool = False,
    ) -> Future[dict[str, Any]]:
        """As :meth:`Model.infer`.

        Args:
            timeout: Seconds that the call may wait.
            sequence: Calls of one sequence share a state, and run in order. The first needs
                ``start``. Other calls begin from the saved state.
        """
        wait = None if timeout is None else min(float(timeout), 1e9)
        return self._submit(
            inputs, True, wait, None if sequence is None else str(sequence), start, end
        )

    def close(self) -> None:
        """Refuses new calls, and returns when the others are answered."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _submit(
        self,
        inputs: Mapping[str, Any],
        named: bool,
        timeout: float | None = None,
        sequence: str | None = None,
        start: bool = False,
        end: bool = False,
    ) -> Future[Any]:
        future: Future[Any] = Future()
        ticket = native.Ticket()
        future.add_done_callback(lambda _: ticket.cancel())

        def finish(result: Any, error: BaseException | None) -> None:
            if not future.set_running_or_notify_cancel():
                return
            if error is None:
                future.set_result(result)
            else:
                future.set_exception(error)

        handle = self._model._handle
        self._batcher.submit(
            handle, dict(inputs), timeout, sequence, start, end, ticket, named, finish
        )
        return future
