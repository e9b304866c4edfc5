"""Runs at the start of every Python process under pretend_gpu.py, after any `sitecustomize` that it hides."""

import importlib.machinery
import importlib.util
import os
import sys


def _start():
    here = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [folder for folder in sys.path if os.path.realpath(folder) != here]
    if spec := importlib.machinery.PathFinder.find_spec("sitecustomize"):
        spec.loader.exec_module(importlib.util.module_from_spec(spec))

    from support.pretend_gpu import pretend

    pretend()


_start()
