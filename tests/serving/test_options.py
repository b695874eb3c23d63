"""The command line repeats the runtime's defaults, since its --help must not import torch."""

from jitney.serving.options import Options
from jitney_cli.main import cli


def test_the_command_has_the_runtimes_defaults():
    given = {option.name: option.default for option in cli.commands["serve"].params}
    for name in ("body", "tensor", "queue"):
        given[f"max_{name}_bytes"] = given.pop(f"max_{name}_mb") << 20
    defaults = vars(Options())
    # The command spells these in its own way, and logs failures where a library stays quiet.
    shared = given.keys() & defaults.keys() - {
        "batching",
        "api_key",
        "allow_origins",
        "log_requests",
    }
    assert len(shared) > 15
    assert {name: given[name] for name in shared} == {name: defaults[name] for name in shared}
