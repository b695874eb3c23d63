"""Reads the names of a classifier's classes from a file, whose suffix decides the format."""

import csv
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from jitney.common.files import StrPath
from jitney.errors import InputError

# Where a configuration keeps its labels: Hugging Face's, TorchServe's, timm's, Ultralytics' and
# COCO's fields, then the usual names of hand-written files.
_LABEL_FIELDS = (
    "id2label",
    "label2id",
    "object_type_names",
    "label_names",
    "names",
    "categories",
    "labels",
    "classes",
    "class_names",
    "class_to_idx",
)
_NAME_FIELDS = ("name", "label", "display_name", "class_name", "class")
_INDEX_FIELDS = ("id", "index", "idx", "class_id", "label_id")
_USE_UTF_8 = "it is not UTF-8 text; save it as UTF-8"

#: A class's index, where the file states one, and its name.
_Entry = tuple[int | None, str]


def read_labels(path: StrPath) -> list[str]:
    """The name of each class, by index. Raises :class:`InputError`.

    A ``.json`` file holds a list or an object of labels, or a configuration that has one. A
    ``.csv`` or ``.tsv`` file has one column. Any other file has one label on each line.
    """
    try:
        labels = _parse(Path(path).read_text("utf-8-sig"), Path(path).suffix.lower())
        if not labels:
            raise ValueError("it holds no labels")
        return labels
    except OSError as error:
        problem = f"{error.strerror}; check the path"
    except UnicodeDecodeError:
        problem = _USE_UTF_8
    except (json.JSONDecodeError, RecursionError) as error:
        problem = f"it is not valid JSON ({error}); fix it, or name it .txt if it lists labels"
    except (ValueError, csv.Error) as error:
        problem = str(error)
    raise InputError(f"cannot read labels from '{path}': {problem}")


def _parse(text: str, suffix: str) -> list[str]:
    if "\0" in text:  # UTF-16 without a byte-order mark is also valid UTF-8.
        raise ValueError(_USE_UTF_8)
    if suffix == ".json":
        return _from_json(json.loads(text, object_pairs_hook=without_repeated_keys))
    if suffix in (".yaml", ".yml"):
        raise ValueError("YAML is not read; write one label on each line of a .txt file, or JSON")
    # splitlines() also breaks at characters such as U+2028, which would shift the later classes.
    lines = text.rstrip().split("\n") if text.strip() else []
    if suffix in (".csv", ".tsv"):
        lines = _only_column(lines)
    return [line.strip() for line in lines]


def without_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An ``object_pairs_hook``. Without it, ``json`` silently keeps a repeated key's last value."""
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members:
            raise ValueError(f"the key '{key}' appears twice in one object; remove one")
        members[key] = value
    return members


def _only_column(lines: list[str]) -> list[str]:
    """The first column. Spreadsheets may add empty columns, with their locale's delimiter."""
    tables = (list(csv.reader([f"{line}\n" for line in lines], delimiter=d)) for d in ",;\t")
    commas, *others = tables
    # Accept another delimiter only if every row has it, since a single name may contain one.
    rows = next((table for table in others if all(len(row) > 1 for row in table)), commas)
    for number, row in enumerate(rows, 1):
        if any(cell.strip() for cell in row[1:]):
            raise ValueError(
                f"row {number} has {len(row)} columns; keep only the column of names, without a "
                "header"
            )
    return ["".join(row[:1]) for row in rows]


def _from_json(found: Any) -> list[str]:
    if isinstance(found, list):
        return _by_index(map(_entry, found))
    if not isinstance(found, dict):
        raise ValueError(f"it holds only {json.dumps(found)}; write a list of names")
    for field in _LABEL_FIELDS:
        if isinstance(found.get(field), list | dict):
            return _from_json(found[field])
    if all(type(value) is int for value in found.values()):
        if not all(key.isdecimal() for key in found):
            return _by_index((index, name) for name, index in found.items())
        if any(int(key) != value for key, value in found.items()):
            raise ValueError(
                "its keys and its values are both numbers, so either may be the index; "
                "write the names as a list"
            )
    if not all(key.isdecimal() for key in found):
        raise ValueError(
            "it maps neither indices to names nor names to indices, and has no field such as "
            f"{', '.join(_LABEL_FIELDS[:3])}; write a list of names"
        )
    return _by_index((int(key), _entry(value)[1]) for key, value in found.items())


def _entry(value: Any) -> _Entry:
    if isinstance(value, str) or type(value) in (int, float):
        return None, str(value)
    parts: list[Any] = value if isinstance(value, list) else []
    if isinstance(value, dict):
        name = next((value[key] for key in _NAME_FIELDS if isinstance(value.get(key), str)), None)
        index = next((value[key] for key in _INDEX_FIELDS if _is_index(value.get(key))), None)
        parts = [name] if index is None else [int(index), name]
    indices = [part for part in parts if type(part) is int]
    names = [part for part in parts if isinstance(part, str)]
    if not names or len(indices) > 1 or len(indices) + len(names) < len(parts):
        raise ValueError(
            f"the entry {json.dumps(value)[:80]} has no name; write it as text, or as "
            '{"id": 0, "name": "cat"}'
        )
    # ImageNet's files have ["n01440764", "tench"], where the readable name comes last.
    return (indices[0] if indices else None), names[-1]


def _is_index(value: Any) -> bool:
    return type(value) is int or (isinstance(value, str) and value.isdecimal())


def _by_index(entries: Iterable[_Entry]) -> list[str]:
    names: dict[int, str] = {}
    for place, (stated, name) in enumerate(entries):
        index = place if stated is None else stated
        if index in names:
            raise ValueError(f"both '{names[index]}' and '{name}' have the index {index}")
        names[index] = name
    if missing := [index for index in range(len(names)) if index not in names]:
        raise ValueError(
            f"no label has the index {missing[0]}; give one for each of the model's classes, from 0"
        )
    return [names[index] for index in range(len(names))]
