"""The ``jitney`` command. It is a separate package, so that ``--help`` does not import torch."""
