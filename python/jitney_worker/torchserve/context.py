"""The `context` that a handler gets. It needs no package ``ts``."""

from dataclasses import dataclass, field
from typing import Any, NoReturn

from jitney_worker.torchserve.metrics import Metrics


class Headers(dict[str, Any]):
    """Also finds a name in another case, since proxies and ASGI servers change that."""

    def get(self, key: str, default: Any = None) -> Any:
        if key in self:
            return self[key]
        return next((value for name, value in self.items() if name.lower() == key.lower()), default)


@dataclass
class RequestProcessor:
    """One request's headers, and its reply's."""

    request_headers: Headers
    status: int = 200
    phrase: str | None = None
    response_headers: dict[str, str] = field(default_factory=dict)

    def get_request_property(self, key: str) -> Any:
        return self.request_headers.get(key)

    def get_request_properties(self) -> dict[str, Any]:
        return self.request_headers

    def report_status(self, code: int, reason_phrase: str | None = None) -> None:
        self.status, self.phrase = code, reason_phrase

    def add_response_property(self, key: str, value: str) -> None:
        self.response_headers[key] = value


class Context:
    header_key_sequence_id = "ts_request_sequence_id"
    header_key_sequence_start = "ts_request_sequence_start"
    header_key_sequence_end = "ts_request_sequence_end"

    def __init__(self, setup: dict[str, Any], model_yaml_config: dict[str, Any]) -> None:
        self.model_name: str = setup["name"]
        self.manifest: dict[str, Any] = setup["manifest"]
        self.model_yaml_config = model_yaml_config
        self.system_properties = {
            "model_dir": setup["folder"],
            "gpu_id": setup["gpu"],
            "batch_size": setup["batch_size"],
            "server_name": "jitney",
            "server_version": setup["server_version"],
            "limit_max_image_pixels": True,
        }
        self.metrics = Metrics(self.model_name)
        self.stopping_criteria = None
        self.request_ids: dict[int, str] = {}
        self.request_processor: list[RequestProcessor] = []

    @property
    def cl_socket(self) -> NoReturn:
        """``send_intermediate_predict_response`` would write to this."""
        raise NotImplementedError("jitney does not support streamed replies")

    def get_request_id(self, idx: int = 0) -> str | None:
        return self.request_ids.get(idx)

    def get_request_header(self, idx: int, key: str) -> Any:
        return self.request_processor[idx].get_request_property(key)

    def get_all_request_header(self, idx: int) -> dict[str, Any]:
        return self.request_processor[idx].get_request_properties()

    def get_sequence_id(self, idx: int) -> Any:
        return self.get_request_header(idx, self.header_key_sequence_id)

    def set_response_header(self, idx: int, key: str, value: str) -> None:
        self.request_processor[idx].add_response_property(key, value)

    def get_response_headers(self, idx: int) -> dict[str, str]:
        return self.request_processor[idx].response_headers

    def set_response_content_type(self, idx: int, value: str) -> None:
        self.set_response_header(idx, "content-type", value)

    def get_response_content_type(self, idx: int) -> str | None:
        return self.get_response_headers(idx).get("content-type")

    def set_response_status(self, code: int = 200, phrase: str = "", idx: int = 0) -> None:
        if self.request_processor:
            self.request_processor[idx].report_status(code, phrase)

    def set_all_response_status(self, code: int = 200, phrase: str = "") -> None:
        for request in self.request_processor:
            request.report_status(code, phrase)

    def get_response_status(self, idx: int) -> tuple[int, str | None]:
        return self.request_processor[idx].status, self.request_processor[idx].phrase
