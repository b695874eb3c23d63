"""Lists the public interface. Run this to add what is new to surface.txt; it removes nothing."""

import inspect
from pathlib import Path

import click
import jitney
import torch
from jitney_cli.main import cli

PINNED = Path(__file__).with_name("surface.txt")
_MODULES = ["bench", "export", "nn", "quantization", "ray", "serving", "splitting", "tuning"]


def _function(name, function):
    """A line for each parameter, so that adding one changes no other."""
    yield name
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return
    for place, p in enumerate(parameters):
        if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) and p.name not in ("self", "cls"):
            plain = isinstance(p.default, bool | int | float | str | tuple | None)
            position = "" if p.kind == p.KEYWORD_ONLY else f"{place}: "
            yield f"{name}({position}{p.name}{f'={p.default!r}' if plain else ''})"


def _python():
    seen = set()
    for module in [jitney, *(getattr(jitney, name) for name in _MODULES)]:
        for short in module.__all__:
            name, value = f"{module.__name__}.{short}", getattr(module, short)
            if not callable(value) or id(value) in seen:
                yield name
                continue
            seen.add(id(value))
            yield from _function(name, value)
            for owner in value.__mro__ if inspect.isclass(value) else ():
                for member in vars(owner) if owner.__module__.startswith("jitney") else ():
                    if not member.startswith("_"):
                        yield from _function(f"{name}.{member}", getattr(value, member))


def _operators():
    """Those that begin with an underscore never reach a saved file."""
    for schema in torch._C._jit_get_all_schemas():
        if schema.name.startswith("jitney::") and "::_" not in schema.name:
            yield f"{schema.name} -> {', '.join(str(result.type) for result in schema.returns)}"
            for place, argument in enumerate(schema.arguments):
                default = f"={argument.default_value!r}" if argument.has_default_value() else ""
                yield f"{schema.name}({place}: {argument.type} {argument.name}{default})"


def _commands():
    for name, command in cli.commands.items():
        for option in command.params:
            if isinstance(option, click.Option):
                yield from (f"jitney {name} {flag}" for flag in option.opts + option.secondary_opts)


def current():
    return {*_python(), *_operators(), *_commands()}


def pinned():
    return set(PINNED.read_text().splitlines())


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in sorted(current() | pinned())))
