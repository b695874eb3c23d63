"""The tokenizer and the text settings in a TorchScript file. docs/text.md has the format."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from jitney.common.files import StrPath
from jitney.errors import Error, LoadError
from jitney.model.model import Model

if TYPE_CHECKING:
    from tokenizers import Tokenizer

INSTALL_HINT = "install jitney with the extra `text`, or run `pip install tokenizers transformers`"


@dataclass(frozen=True)
class TextSettings:
    max_tokens: int
    truncate: bool
    prompt: str


def parse_tokenizer(text: str) -> "Tokenizer":
    """Returns a tokenizer that gives the same ids each time, and neither pads nor truncates."""
    try:
        from tokenizers import Tokenizer
    except ImportError:
        raise Error(f"text needs the package tokenizers; {INSTALL_HINT}") from None
    try:
        tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # The library raises nothing narrower.
        raise Error(f"the library tokenizers cannot read the tokenizer ({error})") from None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    if getattr(tokenizer.model, "dropout", None):
        tokenizer.model.dropout = None
    return tokenizer


def read_tokenizer(path: StrPath) -> "Tokenizer":
    """Takes a tokenizer.json, or the folder that holds it."""
    file = Path(path) / "tokenizer.json" if Path(path).is_dir() else Path(path)
    try:
        return parse_tokenizer(file.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise Error(f"cannot read '{file}': {error.strerror}; check the path") from None
    except UnicodeError:
        raise Error(f"'{file}' is not UTF-8 text; pass the model's tokenizer.json") from None
    except Error as error:
        raise Error(f"cannot use '{file}' as a tokenizer.json: {error}") from None


def text_files(tokenizer: "Tokenizer", settings: TextSettings) -> dict[str, bytes]:
    return {
        "jitney_text.json": json.dumps({"version": 1, **vars(settings)}).encode(),
        "jitney_tokenizer.json": tokenizer.to_str().encode(),
    }


def with_stored_tokenizer(model: Model, path: StrPath) -> Model:
    """Returns a model that takes text if its file has a tokenizer, and otherwise ``model``."""
    if not (stored := model._handle.stored_tokenizer()):
        return model
    try:
        return Model(model._handle.with_tokenizer(parse_tokenizer(stored.decode())))
    except (Error, UnicodeError) as error:
        raise LoadError(f"cannot load '{path}': {error}") from None
