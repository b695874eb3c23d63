"""Programs and saved models rely on these names, arguments, defaults and flags."""

from compatibility import surface


def test_nothing_public_has_gone_or_changed():
    assert sorted(surface.pinned() - surface.current()) == []


def test_everything_public_is_pinned():
    """Run surface.py to mend this."""
    assert sorted(surface.current() - surface.pinned()) == []
