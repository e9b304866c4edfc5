from dataclasses import replace

import pytest

from foretune.autotune.cli import main
from foretune.autotune.drivers.program.exemptions import exempt_in
from foretune.autotune.drivers.program.tuning import conclude

PARAMETERS = ("x", "partial", "out")


@pytest.fixture
def session_of(tmp_path, monkeypatch):
    """The session that `tune` starts with these values of --exempt."""

    def session_of(*values):
        seen = []
        monkeypatch.setattr(
            "foretune.autotune.drivers.program.tuning.tune_command", lambda *given: seen.append(given[1]) or 0
        )
        main(["tune", *(f"--exempt={value}" for value in values), "--", "true"])
        return replace(seen[0], path=str(tmp_path))

    return session_of


@pytest.mark.parametrize(
    ("values", "in_k", "in_other"),
    [
        (["k:partial,out"], ["partial", "out"], []),
        (["k:partial,other:x,out"], ["partial"], ["x", "out"]),
        (["k:part*", "other:out"], ["partial"], ["out"]),
    ],
)
def test_exemption_reaches_only_the_kernel_that_it_names(session_of, values, in_k, in_other):
    session = session_of(*values)
    assert [exempt_in(session, name, PARAMETERS) for name in ("lib.k", "lib.other")] == [in_k, in_other]
    assert conclude(session, [], as_json=False)


@pytest.mark.parametrize("value", ["out", "k:", ":out", "", "out,k:partial"])
def test_exemption_needs_a_kernel_and_an_output(value, capsys):
    assert main(["tune", "--exempt=k:x", f"--exempt={value}", "--", "true"]) == 2
    assert "takes KERNEL:OUTPUT" in capsys.readouterr().err


@pytest.mark.parametrize(("value", "meant"), [("softmax:partail", "partial"), ("sofmax:partial", "softmax")])
def test_exemption_that_names_nothing_is_an_error_with_a_suggestion(session_of, value, meant, capsys):
    session = session_of(value)
    assert exempt_in(session, "lib.softmax", PARAMETERS) == []
    assert not conclude(session, [], as_json=False)
    said = " ".join(capsys.readouterr().err.split())
    assert f"error: --exempt {value}" in said
    assert f'did you mean "{meant}"' in said
