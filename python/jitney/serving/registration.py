"""Reads the parameters of TorchServe's routes that register and scale a model."""

import re
from collections.abc import Mapping

from jitney.errors import InputError

# Each parameter, and the setting of an archive's YAML file that it overrides.
_SETTINGS = {
    "initial_workers": "minWorkers",
    "min_worker": "minWorkers",
    "batch_size": "batchSize",
    "response_timeout": "responseTimeout",
    "startup_timeout": "startupTimeout",
}


def settings_in(parameters: Mapping[str, str]) -> dict[str, int]:
    if parameters.get("handler"):
        raise InputError("the parameter handler is refused; name the handler in the archive")
    if parameters.get("min_worker") == "0":
        raise InputError("a model needs a worker; delete the model to free its memory")
    given = {key: text for key, text in parameters.items() if key in _SETTINGS}
    for key, text in given.items():
        if not re.fullmatch(r"[0-9]{1,9}", text):
            raise InputError(f"the parameter {key} must be a whole number")
    return {_SETTINGS[key]: int(text) for key, text in given.items() if int(text)}


def file_in(parameters: Mapping[str, str]) -> str:
    """The archive's name in the store. It is only looked up, and never used as a path."""
    url = parameters.get("url")
    if not url:
        raise InputError("Parameter url is required.")
    if "/" in url or ":" in url:
        raise InputError(
            "jitney never fetches a URL; put the archive into the served folder, and give its "
            "file's name as url"
        )
    return url


def name_in(parameters: Mapping[str, str]) -> str | None:
    name = parameters.get("model_name")
    if name and not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,199}", name, re.ASCII):
        raise InputError("a model_name has letters, digits, '_', '-' and '.'")
    return name or None
