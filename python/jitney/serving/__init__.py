"""Serves models over HTTP with the Open Inference Protocol."""

from jitney.serving.server import Server

__all__ = ["Server"]
