"""The object that `auto_complete_config` gets."""

import json
from typing import Any

from jitney_worker.triton.tensors import TRITON_STRING_TO_NUMPY


class ModelConfig:
    """Each method raises ``ValueError`` if it would contradict ``config.pbtxt``."""

    def __init__(self, model_config: str) -> None:
        self._config: dict[str, Any] = json.loads(model_config)

    def __str__(self) -> str:
        return json.dumps(self._config)

    def as_dict(self) -> dict[str, Any]:
        return self._config

    def set_max_batch_size(self, max_batch_size: int) -> None:
        given = self._config["max_batch_size"]
        if given > max_batch_size:
            raise ValueError(
                f"max_batch_size is {given} in config.pbtxt, and {max_batch_size} in the model"
            )
        self._config["max_batch_size"] = max_batch_size

    def set_dynamic_batching(self) -> None:
        if "sequence_batching" in self._config:
            raise ValueError("config.pbtxt has sequence_batching, which rules dynamic_batching out")
        self._config.setdefault("dynamic_batching", {})

    def set_model_transaction_policy(self, transaction_policy_dict: dict[str, bool]) -> None:
        if transaction_policy_dict.keys() - {"decoupled"}:
            raise ValueError("a transaction policy has only the key 'decoupled'")
        self._config["model_transaction_policy"] = dict(transaction_policy_dict)

    def add_input(self, input: dict[str, Any]) -> None:
        self._add("input", input, {"optional"})

    def add_output(self, output: dict[str, Any]) -> None:
        self._add("output", output, set())

    def _add(self, side: str, tensor: dict[str, Any], optional_keys: set[str]) -> None:
        if tensor.keys() - optional_keys != {"name", "data_type", "dims"}:
            raise ValueError(f"an {side} needs name, data_type and dims, and has: {list(tensor)}")
        if tensor["data_type"] not in (*TRITON_STRING_TO_NUMPY, "TYPE_BF16"):
            raise ValueError(f"the {side} '{tensor['name']}' has an unknown data_type")
        tensor = tensor | {"dims": [int(size) for size in tensor["dims"]]}
        known = next((t for t in self._config[side] if t["name"] == tensor["name"]), None)
        if known is None:
            self._config[side].append(tensor)
            return
        for key, value in tensor.items():
            if known.get(key) not in (None, False, [], "TYPE_INVALID", value):
                raise ValueError(
                    f"the {side} '{tensor['name']}' has the {key} {known[key]} in config.pbtxt, "
                    f"and {value} in the model"
                )
        known.update(tensor)
