"""Reads a model in the folder layout of transformers and sentence-transformers. Nothing is
downloaded, and no code from the folder runs."""

import contextlib
import inspect
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from jitney.errors import Error
from jitney.model.formats.tokenizer import INSTALL_HINT, parse_tokenizer
from jitney.model.text.encoder import Encoder

# sentence-transformers' names, as the value of `pooling_mode` or as the end of an older key.
_POOLINGS = {
    "mean": "mean",
    "mean_tokens": "mean",
    "cls": "cls",
    "cls_token": "cls",
    "max": "max",
    "max_tokens": "max",
    "lasttoken": "last",
}
_ACTIVATIONS = {kind.__name__: kind for kind in (nn.Identity, nn.Tanh, nn.ReLU, nn.GELU)}
_HEADS = ("ForSequenceClassification", "ForTokenClassification")


def encoder_of_folder(folder: Path, pooling: str | None) -> Encoder:
    """``pooling`` replaces the folder's own."""
    try:
        steps = [
            (step["type"].rpartition(".")[2], folder / step["path"])
            for step in _read_json(folder / "modules.json", [{"type": "Transformer", "path": ""}])
        ]
        if steps[0][0] != "Transformer":
            raise Error(f"its first module is a {steps[0][0]}, and not a Transformer")
        encoder = _read_transformer(steps[0][1], has_pooling=bool(pooling) or len(steps) > 1)
        settings = _read_json(folder / "config_sentence_transformers.json", {})
        if settings.get("truncate_dim"):
            raise Error("it sets truncate_dim; remove that, and ask for `dimensions` in requests")
        if name := settings.get("default_prompt_name"):
            encoder.prompt = settings["prompts"][name]
        encoder.pooling = pooling
        _add_steps(encoder, steps[1:])
    except (AttributeError, LookupError, TypeError) as error:
        raise Error(f"cannot prepare '{folder}': its settings are damaged ({error!r})") from None
    except Error as error:
        raise Error(f"cannot prepare '{folder}': {error}") from None
    return encoder


def _read_json(path: Path, default: Any = None) -> Any:
    if default is not None and not path.exists():
        return default
    try:
        return json.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise Error(f"cannot read '{path}': {error.strerror}; download it too") from None
    except ValueError as error:
        raise Error(f"'{path}' is not JSON in UTF-8 ({error})") from None


@contextlib.contextmanager
def _transformers() -> Iterator[Any]:
    """Yields the package, without its progress bars and reports."""
    try:
        import transformers
    except ImportError:
        raise Error(f"a folder needs the package transformers; {INSTALL_HINT}") from None
    logging = transformers.utils.logging
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield transformers
    except Exception as error:  # Its loaders raise errors of many libraries.
        raise Error(f"transformers cannot load it: {error}") from None
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


def _read_transformer(folder: Path, has_pooling: bool) -> Encoder:
    if not (folder / "config.json").exists():
        raise Error("it has no config.json; pass a Hugging Face model's folder, or a .pt file")
    architecture = (_read_json(folder / "config.json").get("architectures") or [""])[0]
    head = "" if has_pooling else next((h for h in _HEADS if architecture.endswith(h)), None)
    if head is None:
        raise Error("it is no classifier, and names no pooling; pass --pooling mean or cls")
    options = {"local_files_only": True, "trust_remote_code": False}
    with _transformers() as transformers:
        loaded = transformers.AutoTokenizer.from_pretrained(folder, **options)
        model, report = getattr(transformers, "AutoModel" + head).from_pretrained(
            folder, dtype=torch.float32, output_loading_info=True, **options
        )
        tokenizer_text = loaded.backend_tokenizer.to_str()
    model.loss_function = None  # Tracing reads every property, and this one would log a warning.
    # transformers makes up random weights, and an empty vocabulary, for those that are missing.
    missing = sorted(key for key in report["missing_keys"] if head or not key.startswith("pooler."))
    if missing:
        raise Error(f"its weights lack {missing[0]}; use a folder with all of them")
    if len(loaded) <= len(loaded.all_special_ids):
        raise Error("it has no tokenizer; download its tokenizer.json too")
    if loaded.truncation_side != "right":
        raise Error("its tokenizer truncates on the left, and jitney only on the right")

    own = _read_json(folder / "sentence_bert_config.json", {})
    tokenizer = parse_tokenizer(tokenizer_text)
    if own.get("do_lower_case"):
        from tokenizers import normalizers

        later = [tokenizer.normalizer] if tokenizer.normalizer else []
        tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *later])
    positions = getattr(model.config, "max_position_embeddings", -1)
    max_tokens = own.get("max_seq_length") or loaded.model_max_length
    max_tokens = min(max_tokens, positions if positions > 0 else 8192)
    takes = inspect.signature(model.forward).parameters
    has_types = "token_type_ids" in loaded.model_input_names and "token_type_ids" in takes
    no_cache = {"use_cache": False} if "use_cache" in takes else {}

    def call(module: Any, ids: Tensor, mask: Tensor, types: Tensor) -> Tensor:
        more = {"token_type_ids": types} if has_types else {}
        return module(input_ids=ids, attention_mask=mask, **more, **no_cache)[0]

    names = [name for _, name in sorted(model.config.id2label.items())]
    labels = names if head == _HEADS[0] and len(names) > 1 else None
    return Encoder(model.eval(), call, tokenizer, max_tokens, labels=labels)


def _add_steps(encoder: Encoder, steps: list[tuple[str, Path]]) -> None:
    for index, (kind, folder) in enumerate(steps):
        if kind == "Pooling" and index == 0:
            encoder.pooling = encoder.pooling or _read_pooling(folder, bool(encoder.prompt))
        elif kind == "Dense" and index > 0:
            encoder.dense += _read_dense(folder)
        elif kind != "Normalize" or not 0 < index == len(steps) - 1:
            raise Error(
                f"its module {kind} is not supported in that place; jitney takes a Transformer, "
                "then Pooling, Dense and Normalize"
            )
    if steps:
        encoder.normalize = steps[-1][0] == "Normalize"


def _read_pooling(folder: Path, has_prompt: bool) -> str:
    settings, prefix = _read_json(folder / "config.json"), "pooling_mode_"
    older = [k.removeprefix(prefix) for k, on in settings.items() if k.startswith(prefix) and on]
    given = settings.get("pooling_mode") or older or "mean"
    mode = given if isinstance(given, str) else "+".join(given)
    if mode not in _POOLINGS:
        raise Error(f"its pooling, {mode}, is not supported; choose one with --pooling")
    if has_prompt and not settings.get("include_prompt", True):
        raise Error("its pooling leaves the prompt out, which is not supported")
    return _POOLINGS[mode]


def _read_dense(folder: Path) -> list[nn.Module]:
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    settings = _read_json(folder / "config.json")
    activation = settings["activation_function"].rpartition(".")[2]
    if activation not in _ACTIVATIONS or settings.get("use_residual"):
        raise Error(f"its Dense module has a residual or {activation}, which is not supported")
    linear = nn.Linear(settings["in_features"], settings["out_features"], settings["bias"])
    try:
        weights = load_file(folder / "model.safetensors")
        linear.load_state_dict({k.removeprefix("linear."): v for k, v in weights.items()})
    except (OSError, RuntimeError, SafetensorError) as error:
        raise Error(f"cannot read the weights in '{folder}': {error}") from None
    return [linear, _ACTIVATIONS[activation]()]
