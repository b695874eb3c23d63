"""The process in which a server runs one instance of users' Python.

It is a package apart from ``jitney``, so that a model which needs only NumPy never imports torch.
"""
