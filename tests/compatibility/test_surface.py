"""Programs and saved models rely on these names, arguments, defaults and flags."""

import inspect
import re

import jitney
from compatibility import surface
from support import ROOT

DOCS = "\n".join(page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")])


def test_nothing_public_has_gone_or_changed():
    assert sorted(surface.pinned() - surface.current()) == []


def test_everything_public_is_pinned():
    """Run surface.py to pin the new lines."""
    assert sorted(surface.current() - surface.pinned()) == []


def test_every_pinned_name_is_in_the_docs():
    words = {*re.findall(r"\w+", DOCS)}
    assert [name for name in surface.DOCUMENTED if not words >= {*re.findall(r"\w+", name)}] == []


def test_the_public_packages_export_only_documented_names():
    documented = [surface.resolve(name) for name in surface.DOCUMENTED]
    first_parts = {name.partition(".")[0] for name in surface.DOCUMENTED}
    packages = filter(inspect.ismodule, (getattr(jitney, name, None) for name in first_parts))
    exported = {
        f"{package.__name__}.{name}": getattr(package, name)
        for package in [jitney, *packages]
        for name in package.__all__
    }
    assert [n for n, x in exported.items() if x not in documented and not inspect.ismodule(x)] == []
