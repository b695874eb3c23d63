"""The Python side of runtime/verify, which checks that two models give the same answers."""
