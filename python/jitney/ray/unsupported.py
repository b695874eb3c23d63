"""The models that only a single server can serve. The gateway neither forwards TorchServe's routes,
nor pins the sequences of these models to a replica."""

from collections.abc import Sequence
from pathlib import Path

from jitney.errors import LoadError
from jitney.serving.archives import is_archive
from jitney.serving.layout import find_models


def check_supported(paths: Sequence[Path]) -> None:
    for name, path in find_models(paths):
        if reason := refusal_of(path):
            raise LoadError(f"cannot serve '{name}': {reason}")


def refusal_of(path: Path) -> str | None:
    kind = "TorchServe archives" if is_archive(path) else _triton_kind(path)
    return kind and f"--ray does not support {kind}; serve it without --ray"


def _triton_kind(path: Path) -> str | None:
    if not path.is_dir():
        return None
    from jitney.serving.triton_config import Config

    try:
        config = Config(path)
        file = (config.file_names or ["model.py"])[0]
    except LoadError:  # The replicas will report it.
        return None
    if file.endswith(".py") and any((version / file).exists() for version in path.iterdir()):
        return "Python models"
    if config.is_ensemble:
        return "ensembles"
    return "control inputs or implicit state" if config.has_sequence_inputs else None
