"""Unpacking TorchServe's archives, and refusing those that cannot be served."""

import io
import json
import stat
import tarfile
import zipfile

import pytest
from jitney import LoadError
from jitney.ray.unsupported import refusal_of
from jitney.serving import archives
from serving.archives import put_archive
from serving.python_models import X_TO_Y, put_config, put_ensemble, put_python
from serving.repositories import factor, index, is_ready, put, served
from support import Times

MANIFEST = json.dumps({"model": {"modelName": "m", "handler": "handler.py"}})


def write(path, name, data=b"x", link=False):
    """An archive with a manifest and one more member."""
    members = {"MAR-INF/MANIFEST.json": MANIFEST.encode(), name: data}
    if path.suffix == ".mar":
        with zipfile.ZipFile(path, "w") as archive:
            for own, content in members.items():
                entry = zipfile.ZipInfo(own)
                entry.external_attr = stat.S_IFLNK << 16 if link and own == name else 0
                archive.writestr(entry, content, zipfile.ZIP_DEFLATED)
        return
    with tarfile.open(path, "w:gz") as archive:
        for own, content in members.items():
            entry = tarfile.TarInfo(own)
            entry.size = len(content)
            if link and own == name:
                entry.type, entry.linkname, entry.size = tarfile.SYMTYPE, "..", 0
            archive.addfile(entry, io.BytesIO(content))


@pytest.mark.parametrize("file", ["m.mar", "m.tar.gz"])
@pytest.mark.parametrize(
    ("member", "reason"),
    [
        ({"name": "../escaped"}, "outside the archive"),
        ({"name": "a/../../escaped"}, "outside the archive"),
        ({"name": "..\\escaped"}, "outside the archive"),
        ({"name": "{tmp}/escaped"}, "outside the archive"),
        ({"name": "up", "link": True}, "a link or a device"),
        ({"name": "MAR-INF"}, "both a file and a folder"),
        ({"name": "zeros", "data": bytes(2 << 20)}, "more than 1 MiB; raise --max-archive-mb"),
    ],
)
def test_unpacking_stays_inside_its_folder_and_its_limit(file, member, reason, tmp_path):
    write(tmp_path / file, **member | {"name": member["name"].format(tmp=tmp_path)})
    (tmp_path / "out").mkdir()
    with pytest.raises(LoadError, match=reason):
        archives.unpack(tmp_path / file, tmp_path / "out", 1 << 20)
    assert {path.name for path in tmp_path.rglob("*")} == {file, "out", "MAR-INF", "MANIFEST.json"}


@pytest.mark.parametrize("file", ["m.mar", "m.tar.gz"])
def test_a_damaged_archive_is_refused_or_unpacks_whole(file, tmp_path):
    content = bytes(range(256))
    write(tmp_path / file, "weights", content)
    whole = (tmp_path / file).read_bytes()
    flipped = (
        whole[:i] + bytes([whole[i] ^ 0x21]) + whole[i + 1 :] for i in range(0, len(whole), 2)
    )
    for number, data in enumerate([*flipped, *(whole[:size] for size in range(0, len(whole), 9))]):
        (tmp_path / file).write_bytes(data)
        try:
            folder = archives.unpack(tmp_path / file, tmp_path / str(number), 1 << 20)
        except LoadError:
            continue
        assert (folder / "weights").read_bytes() == content


def test_an_archive_that_cannot_be_served_gives_its_reason(tmp_path):
    works = "def handle(data, context): pass"
    cases = {
        "uses sequenceBatching": {"handler.py": works, "config.yaml": "sequenceBatching: true"},
        "batchSize must be a whole number": {"handler.py": works, "config.yaml": "batchSize: few"},
        "not valid YAML": {"handler.py": works, "config.yaml": "a: ["},
        "imports 'no_such_package'": {"handler.py": "import no_such_package"},
        "exactly one class, and has: A, B": {"handler.py": "class A: pass\nclass B: pass"},
    }
    for number, files in enumerate(cases.values()):
        put_archive(tmp_path, f"m{number}", "handler.py", files=files)
    with zipfile.ZipFile(tmp_path / "plain.mar", "w") as archive:
        archive.writestr("a", "b")
    with served(tmp_path, allow_native_code=True, allow_control=True) as (_, server):
        problems = index(server)
    for number, reason in enumerate(cases):
        assert reason in problems[f"m{number}", None]
    assert "has no MAR-INF/MANIFEST.json" in problems["plain", None]


def test_an_archive_does_not_take_the_name_of_the_model_that_was_extracted_from_it(tmp_path):
    put(tmp_path / "m.pt", Times(2))
    write(tmp_path / "m.mar", "handler.py")
    with served(tmp_path) as (_, server):
        assert (factor(server), is_ready(server)) == (2, True)
        assert "--allow-native-code" in index(server)["m.mar", None]


def test_ray_refuses_each_kind_by_name(tmp_path):
    write(tmp_path / "a.mar", "handler.py")
    put_python(tmp_path / "b", "pass")
    put_ensemble(tmp_path / "c", X_TO_Y, ("b", {}, {}))
    put_config(tmp_path / "d", 'sequence_batching { state { input_name: "s" } }')
    put(tmp_path / "e/1/model.pt", Times(2))
    *refusals, none = map(refusal_of, sorted(tmp_path.iterdir()))
    kinds = "TorchServe archives", "Python models", "ensembles", "implicit state"
    assert all(kind in refusal for kind, refusal in zip(kinds, refusals, strict=True))
    assert none is None
