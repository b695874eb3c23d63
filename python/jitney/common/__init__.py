"""Helpers that need no model: safe file writing, nested values and module copies."""
