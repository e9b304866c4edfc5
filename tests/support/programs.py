"""Running a snippet as a user's own program."""

import functools
import json
import os
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

_LIMIT_S = 120
# For each line that it reads it forks a child, which leaves the loop, runs the code and ends as any program does.
_PARENT = f"""
import json, os, signal, sys, torch
for line in sys.stdin:
    if not (child := os.fork()):
        break
    print(os.waitpid(child, 0)[1], flush=True)
else:
    os._exit(0)
code, cwd, environment, folder = json.loads(line)
for descriptor, name in enumerate(("in", "out", "errors")):
    os.dup2(os.open(os.path.join(folder, name), os.O_RDWR | os.O_CREAT), descriptor)
os.environ.clear()
os.environ.update(environment)
os.chdir(cwd)
signal.alarm({_LIMIT_S})
exec(code, {{"__name__": "__main__"}})
"""


def run_python(code, cwd=None, **environment):
    """What `code` prints in a new process, which must succeed."""
    command = [sys.executable, "-c", textwrap.dedent(code)]
    done = subprocess.run(command, env=_with(environment), cwd=cwd, capture_output=True, text=True, timeout=_LIMIT_S)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def run_after_torch(code, cwd=".", **environment):
    """The same in a process that has imported torch and nothing of ours, which spares each test that import.

    So it can't test a variable that Python or torch reads as it starts.
    """
    parent = _parent()
    with tempfile.TemporaryDirectory() as folder:
        request = [textwrap.dedent(code), os.path.abspath(cwd), _with(environment), folder]
        print(json.dumps(request), file=parent.stdin, flush=True)
        assert parent.stdout.readline() == "0\n", Path(folder, "errors").read_text()
        return Path(folder, "out").read_text().strip()


@functools.cache
def _parent():
    """It ends when its input closes, with this process."""
    return subprocess.Popen([sys.executable, "-c", _PARENT], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def _with(variables):
    return os.environ | {name: str(value) for name, value in variables.items()}
