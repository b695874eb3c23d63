"""Uses the custom operator in a traced and in a scripted model, and saves both."""

import argparse
from pathlib import Path

import jitney
import torch
from torch import Tensor
from torch.utils.cpp_extension import load_inline


class Crop(torch.nn.Module):
    def forward(self, image: Tensor, warp: Tensor) -> Tensor:
        patch: Tensor = torch.ops.my_ops.warp_perspective(image, warp)
        return patch.relu()


def build_inline(folder: Path) -> None:
    """Compiles op.cpp into ``folder / "my_ops.so"``, and loads it."""
    load_inline(
        "my_ops",
        Path(__file__).with_name("op.cpp").read_text(),
        extra_include_paths=[jitney.include_path],
        extra_ldflags=jitney.link_flags,
        build_directory=str(folder),
        is_python_module=False,
        no_implicit_headers=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="folder for the models")
    parser.add_argument("--library", help="the built library; without it, load_inline builds one")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    if options.library:
        torch.ops.load_library(options.library)
    else:
        build_inline(options.out)

    example = (torch.arange(256.0).view(16, 16), torch.diag(torch.tensor([0.5, 0.5, 1.0])))
    forms = {"traced": torch.jit.trace(Crop(), example), "scripted": torch.jit.script(Crop())}
    for name, module in forms.items():
        # main.cpp runs the stored example, which by default would be generated data.
        jitney.save(module, options.out / f"{name}.pt", example, store_example=True)
    print(f"output sums to {Crop()(*example).sum():g}")


if __name__ == "__main__":
    main()
