"""Compares jitney with torch on small random models. docs/development.md says how to run it."""
