"""The ``jitney`` command. Apart from the library, so that ``--help`` needs no torch."""
