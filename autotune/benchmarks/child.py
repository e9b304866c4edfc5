"""The environment of a Python process that must import this same Foretune, installed or not."""

import os
from pathlib import Path

import foretune


def child_environment(**variables: str) -> dict[str, str]:
    """This process's environment, with `variables` set."""
    source = Path(foretune.__file__).parent.parent
    paths = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    # An installed copy is found without help, and site-packages must not come before the standard library.
    first = [str(source)] if (source.parent / "pyproject.toml").is_file() else []
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, first + paths)), **variables}
