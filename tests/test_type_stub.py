import inspect
import runpy
from pathlib import Path

import foretune
from foretune.kernels.dispatch.functional import FUNCTIONS

STUB = runpy.run_path(str(Path(foretune.__file__).with_suffix(".pyi")))


def test_type_checkers_see_the_parameters_that_each_op_has():
    def parameters(function):
        return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]

    declared = {name: parameters(STUB[name]) for name in FUNCTIONS if name in STUB}
    assert {"relu", "linear", "cross_entropy"} <= declared.keys()
    assert declared == {name: parameters(FUNCTIONS[name]) for name in declared}


def test_type_checkers_see_every_other_public_name():
    others = [name for name in foretune.__all__ if name not in FUNCTIONS]
    assert {name: STUB.get(name) for name in others} == {name: getattr(foretune, name) for name in others}
