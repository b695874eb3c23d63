"""How commands show results and progress."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import click
from rich.console import Console
from rich.text import Text


def labelled_rows(rows: Mapping[str, Sequence[str]]) -> str:
    """A label with no lines is left out."""
    return "\n".join(
        f"{'' if index else label:<11}{line}"
        for label, lines in rows.items()
        for index, line in enumerate(lines)
    )


@contextmanager
def status() -> Iterator[Callable[[str], None]]:
    """Yields a function that shows the current step on stderr. A log gets a line for each stage."""
    console = Console(stderr=True)
    if console.is_terminal:
        with console.status("") as spinner:
            yield lambda step: spinner.update(Text(step))
        return
    stages = [""]

    def log(step: str) -> None:
        if step.split()[0] != stages[-1]:
            stages.append(step.split()[0])
            click.echo(step, err=True)

    yield log
