import pytest
import torch

from foretune.autotune.arguments import import_modules, parse_dtypes, parse_ops, parse_range, parse_shape
from foretune.kernels.errors import UsageError


@pytest.mark.parametrize(
    "text",
    [
        "1024x4096",
        "1024,4096",
        "1024 X 4096",
        "(1024, 4096)",
        "torch.Size([1024, 4096])",
        "1Kx4k",
        "1024 4096",
        "1024x4096\r\n",
        "(\n    1024,\n    4096,\n)",
        "2**10*2^12",
    ],
)
def test_spellings_of_a_shape_agree(text):
    assert parse_shape(text) == (1024, 4096)


@pytest.mark.parametrize(
    ("text", "size"),
    [("4M", 2**22), ("1.5k", 1536), ("1e6", 10**6), ("1_000", 1000), ("(7,)", 7), ("1Gi", 2**30)],
)
def test_sizes_may_be_abbreviated(text, size):
    assert parse_shape(text) == (size,)


@pytest.mark.parametrize("text", ["", "x", "4x", "-4", "0", "4x0", "1.5", "4MB", "1,000,000", "9" * 5000, "1Gx1Gx1G"])
def test_malformed_or_impossible_shape_is_refused(text):
    with pytest.raises(UsageError, match="shape"):
        parse_shape(text)


def test_sizes_listed_with_commas_are_not_taken_for_a_huge_shape():
    with pytest.raises(UsageError, match="repeat --shape"):
        parse_shape("4M,16M")
    assert parse_shape("1K,4M") == (2**10, 2**22)


@pytest.mark.parametrize("gap", ["\r", "\n", "\r\n", "\t", " ", ",", ", ", "\N{LINE SEPARATOR}"])
@pytest.mark.parametrize("shapes", [("8x64", "128x64"), ("64x1024", "4096"), ("1..8x64", "16x64"), ("4M", "16M")])
def test_several_shapes_in_one_argument_are_refused(gap, shapes):
    text = gap.join(shapes)
    with pytest.raises(UsageError, match="--shape") as raised:
        (parse_range if ".." in text else parse_shape)(text)
    assert len(str(raised.value).splitlines()) == 1


@pytest.mark.parametrize("text", ["1024\r4096", "1024\n4096", "1024,\r\n4096", "8,64 16,64"])
def test_lines_of_sizes_are_not_taken_for_axes(text):
    with pytest.raises(UsageError, match="reads as several"):
        parse_shape(text)


def test_names_may_be_repeated_or_joined():
    assert [op.name for op in parse_ops(["relu, gelu", "relu"])] == ["relu", "gelu"]
    assert parse_dtypes(["half,torch.float16", "BF16"]) == [torch.float16, torch.bfloat16]
    with pytest.raises(UsageError, match="empty"):
        parse_dtypes([""])


@pytest.mark.parametrize(
    ("name", "source", "words"),
    [
        ("exits_early", "raise SystemExit(3)", "SystemExit"),
        ("typo_in", "def", "SyntaxError"),
        ("json", "", "rename"),
    ],
)
def test_file_that_cannot_be_imported_is_a_wrong_call(tmp_path, monkeypatch, name, source, words):
    monkeypatch.syspath_prepend(tmp_path / "restores the path")
    (tmp_path / f"{name}.py").write_text(source)
    with pytest.raises(UsageError, match=words):
        import_modules([str(tmp_path / f"{name}.py")])
