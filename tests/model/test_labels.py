"""Reading label files in the formats that people use."""

import json

import jitney
import pytest
from jitney.model.formats.labels import read_labels


@pytest.fixture
def labels(tmp_path):
    def read(name, text, encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return read_labels(tmp_path / name)

    return read


@pytest.mark.parametrize(
    "content",
    [
        ["cat", "café"],
        {"1": "café", "0": "cat"},
        {"1": ["n2", "café"], "0": ["n1", "cat"]},
        {"café": 1, "cat": 0},
        {"model_type": "vit", "id2label": {"0": "cat", "1": "café"}, "label2id": {"LABEL_0": 0}},
        {"label2id": {"café": 1, "cat": 0}, "hidden_size": 8},
        {"object_type_names": ["cat", "café"]},
        [{"id": 1, "name": "café"}, {"id": 0, "name": "cat"}],
        [{"index": "1", "label": "café"}, {"index": "0", "label": "cat"}],
        [{"name": "cat"}, {"name": "café"}],
        [["café", 1], ["cat", 0]],
        [[0, "cat"], [1, "café"]],
    ],
)
def test_json_gives_the_names_by_index(content, labels):
    assert labels("labels.JSON", json.dumps(content), "utf-8-sig") == ["cat", "café"]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("labels.txt", "a \nb c\t\n  \n", ["a", "b c"]),
        ("labels", "\ufeffa\r\nb c\r\n\r\n", ["a", "b c"]),
        ("labels.txt", "a\rb\r", ["a", "b"]),
        ("vocab.txt", "[PAD]\n{\n", ["[PAD]", "{"]),
        ("labels.txt", "a\u2028b\nc\x85d\n\ne", ["a\u2028b", "c\x85d", "", "e"]),
        ("labels.csv", '"tench, a fish"\r\ncat\r\n', ["tench, a fish", "cat"]),
        ("labels.csv", 'tench, a fish;\n"two\nlines";\n', ["tench, a fish", "two\nlines"]),
    ],
)
def test_text_has_a_label_on_each_line(name, text, expected, labels):
    assert labels(name, text) == expected


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize(("name", "text"), [("l.txt", "cat\ndog…\n"), ("l.json", '["a", "b…"]')])
def test_other_encodings_are_refused(name, text, encoding, labels):
    with pytest.raises(jitney.InputError, match="save it as UTF-8"):
        labels(name, text, encoding)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("l.json", "cat\ndog\n", "not valid JSON .*line 1"),
        ("l.json", '["cat", "dog",]', "not valid JSON"),
        ("l.json", '{"0": "cat", "0": "dog"}', "the key '0' appears twice"),
        ("l.json", '{"1": "cat", "2": "dog"}', "no label has the index 0"),
        ("l.json", '[["cat", 0], ["dog", 0]]', "both 'cat' and 'dog' have the index 0"),
        ("l.json", '[{"id": 0, "colour": "red"}]', "has no name"),
        ("l.json", '["cat", null]', "the entry null has no name"),
        ("l.json", '{"0": 1, "1": 2}', "either may be the index"),
        ("l.json", '{"model_type": "bert"}', "no field such as id2label"),
        ("l.csv", "0;cat\n1;dog\n", "row 1 has 2 columns"),
        ("l.yaml", "- cat\n- dog\n", "YAML is not read"),
        ("l.txt", "\n", "holds no labels"),
    ],
)
def test_what_is_ambiguous_is_refused_with_its_cause(name, text, message, labels):
    with pytest.raises(jitney.InputError, match=message):
        labels(name, text)
