"""The models of architectures.py, their cached files, and the runtimes that run those files."""
