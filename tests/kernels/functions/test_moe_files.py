"""`foretune export` and `foretune import`, against the rules by which vLLM 0.36 and SGLang 1.0 load their files."""

import json
import runpy
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import foretune
from foretune.kernels.config import DeviceModel
from foretune.kernels.configs.config_file import read_config_file, save_entries
from foretune.kernels.configs.entry import Entry
from foretune.kernels.configs.lookup import explain_choice
from foretune.kernels.configs.size_range import read_range
from foretune.kernels.functions.spec import FunctionSpec
from foretune.kernels.problem import Kind
from support.functions import takes

ROOT = Path(__file__).parents[3]
SAMPLES = ROOT / "tests" / "samples" / "moe"
H200 = DeviceModel("cuda", "NVIDIA H200 NVL", "sm_90", 132)


def knobs(block):
    return {"BLOCK_SIZE_M": block, "BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 64, "GROUP_SIZE_M": 1}


def entry(tokens, span, block, dtype="bfloat16", K=64, **fields):
    problem = Kind.parse("moe", dtype).with_sizes({"M": tokens, "K": K, "E": 8, "N": 32})
    usual = {"kernel_hash": "a-b", "compiler": "triton 3.6.0", "example": {"default": knobs(64)}}
    return Entry(problem, knobs(block), checked=span and read_range(f"{span}x{K}x8x32"), **usual | fields)


def loaded(path):
    """What a server does: a batch takes the nearest key. Only vLLM passes over one that is no number."""
    body = json.loads(path.read_text())
    if not path.parent.name.startswith("triton_"):
        body.pop("triton_version", None)
    configs = {int(key): config for key, config in body.items()}
    return lambda tokens: configs[min(configs, key=lambda key: abs(key - tokens))]


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*.json")}


@pytest.mark.parametrize(
    ("form", "dtype", "name"),
    [
        ("vllm", "bfloat16", "E=8,N=32,device_name=NVIDIA_H200.json"),
        ("vllm", "float16:quant=int4_w4a16", "E=8,N=64,device_name=NVIDIA_H200,dtype=int4_w4a16.json"),
        ("vllm", "float32", "E=8,N=32,device_name=NVIDIA_H200,dtype=float32.json"),
        (
            "vllm",
            "float16:quant=fp8_w8a8:block_shape=(128,64)",
            "E=8,N=32,device_name=NVIDIA_H200,dtype=fp8_w8a8,block_shape=[128,64].json",
        ),
        (
            "sglang",
            "float16:quant=fp8_w8a8:block_shape=(128,64)",
            "configs/triton_3_6_0/E=8,N=32,device_name=NVIDIA_H200_NVL,dtype=fp8_w8a8,block_shape=[128, 64].json",
        ),
        (
            "sglang",
            "bfloat16:quant=int8_w8a8:per_channel_quant=True",
            "configs/triton_3_6_0/E=8,N=32,device_name=NVIDIA_H200_NVL,dtype=int8_w8a8,per_channel_quant=True.json",
        ),
    ],
)
def test_a_server_finds_the_file_and_gets_only_configs_that_were_checked(
    command, config_dir, tmp_path, form, dtype, name
):
    # The nearest tuned size alone would give 13 tokens the first config, which was checked only up to 12.
    save_entries(config_dir, H200, [entry(8, "1..12", 16, dtype), entry(100, "5..400", 128, dtype)])
    status, said = command(f"export --format {form}-moe --op moe --out", tmp_path)
    assert (status, list(files_in(tmp_path)), "checked for 1 to 400 tokens" in said) == (0, [name], True), said
    blocks = [loaded(tmp_path / name)(tokens)["BLOCK_SIZE_M"] for tokens in range(1, 1001)]
    assert blocks == [16] * 12 + [128] * 388 + [64] * 600


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ([], "no GPU has entries"),
        ([entry(8, "1..12", 16), entry(100, "20..400", 128)], "no config was checked for M=13..19"),
        ([entry(8, None, 16)], "no config was checked for M=1..7"),
        ([entry(8, "1..12", 16, example={"default": {"BLOCK_SIZE_M": 16}})], "need the knob BLOCK_SIZE_N"),
        ([entry(8, "1..12", 16, example={"default": knobs(16) | {"way": 1}})], "has no knob way"),
        ([entry(8, "1..12", 16, example={"default": knobs(16) | {"SPLIT_K": 2}})], "has no knob SPLIT_K"),
        ([entry(8, "1..12", 16, example={"default": knobs(16), "valid": True})], "--import"),
        ([entry(8, "1..12", 16), entry(9, "1..12", 32, kernel_hash="c-d")], "several versions"),
        ([entry(8, "1..12", 16, "bfloat16:w2=float8_e4m3fn")], "no flag quant"),
        ([entry(8, "1..12", 16, "bfloat16:quant=a/b")], "no server would look"),
        ([replace(entry(8, None, 16), problem=Kind("moe", "float16").with_sizes({"M": 8}))], "has no size E"),
        ([entry(8, "1..12", 16), entry(8, "1..12", 32, K=128)], "choose one with --where"),
    ],
)
def test_export_refuses_with_the_cause_and_writes_nothing(command, config_dir, tmp_path, entries, cause):
    save_entries(config_dir, H200, entries)
    status, said = command("export --format vllm-moe --op moe --out", tmp_path)
    assert (status, cause in said, files_in(tmp_path)) == (1, True, {}), said
    if "--where" in cause:
        assert command("export --format vllm-moe --op moe --where K=128 --out", tmp_path)[0] == 0


@pytest.mark.parametrize(("form", "other"), [("vllm", "sglang"), ("sglang", "vllm")])
def test_a_real_file_survives_import_and_export(command, config_dir, tmp_path, form, other):
    assert command(f"import --format {form}-moe --op moe", SAMPLES / form, "--out", config_dir)[0] == 0
    assert command(f"export --format {other}-moe --op moe --out", tmp_path)[0] == 1
    status, said = command(f"export --format {form}-moe --op moe --out", tmp_path)
    assert (status, "not checked" in said, files_in(tmp_path)) == (0, True, files_in(SAMPLES / form))


def test_a_file_of_no_known_triton_goes_where_sglang_can_read_the_folders_name(command, config_dir, tmp_path):
    (path := tmp_path / "E=1,N=2,device_name=X.json").write_text(json.dumps({"1": knobs(16)}))
    command("import --format sglang-moe --op moe", path, "--out", config_dir)
    assert command("export --format sglang-moe --op moe --out", tmp_path / "out")[0] == 0
    assert list(files_in(tmp_path / "out")) == [f"configs/triton_0_0_0/{path.name}"]


@pytest.mark.parametrize("text", ["[]", "{}", '{"1": 2}', '{"x": {}}', '{"1": {"tile": 2}}', "{", "\0"])
def test_import_names_a_file_that_it_cannot_read(command, config_dir, tmp_path, text):
    (tmp_path / "E=1,N=2,device_name=X.json").write_text(text)
    status, said = command("import --format vllm-moe --op moe", tmp_path)
    assert (status, "device_name=X.json" in said, files_in(config_dir)) == (1, True, {})


@pytest.mark.triton
def test_the_example_starts_from_imported_configs_and_servers_select_what_we_do(command, config_dir, tmp_path):
    pytest.importorskip("triton")
    from support.recording_driver import H100, interpreting

    example = runpy.run_path(ROOT / "examples" / "triton_moe.py")
    moe, make_inputs = example["fused_moe"], example["make_inputs"]
    sizes = {"M": 2, "K": 16, "E": 2, "N": 16, "top": 1}
    command("import --format vllm-moe --op fused_moe", SAMPLES / "vllm")
    [sample] = (SAMPLES / "vllm").iterdir()
    with interpreting():
        with foretune.mode("strict"), pytest.raises(foretune.NotTunedError):
            moe(**make_inputs(sizes, torch.bfloat16, "cpu"))
        with pytest.MonkeyPatch.context() as patch:  # Their config is the fastest.
            patch.setattr(
                FunctionSpec, "run", timed_as(FunctionSpec.run, lambda knobs: 1 + (knobs != loaded(sample)(2)))
            )
            status, said = command("tune --device cpu --op fused_moe --trials 2 --shape M=2,K=16,E=2,N=16,top=1")
    assert status == 0, said
    [tuned] = read_config_file(config_dir / H100.file_name).entries.values()
    assert tuned.config == loaded(sample)(2)
    for form in ("vllm", "sglang"):
        assert command(f"export --format {form}-moe --op fused_moe --out", tmp_path / form)[0] == 0
        [path] = (tmp_path / form).rglob("E=2,N=16,device_name=NVIDIA_H100_80GB_HBM3.json")
        for tokens in range(1, 20):
            ours = explain_choice(tuned.problem.at((tokens, *tuned.problem.shape[1:])), H100, "tuned")
            assert loaded(path)(tokens) == ours.config


@pytest.mark.triton
def test_over_a_range_with_several_winners_a_server_runs_what_a_call_of_ours_does(command, tmp_path):
    pytest.importorskip("triton")
    from support.recording_driver import interpreting

    def inputs(key, dtype, device):
        return {"x": torch.ones(key["M"], dtype=dtype), "w": torch.ones(key["E"], key["N"], dtype=dtype)}

    space, seen = {name: [value] for name, value in knobs(64).items()} | {"BLOCK_SIZE_M": [2, 16]}, []

    @foretune.tunable(space=space, key=["x[M]", "w[E, N]"], probe=["M"], inputs=inputs)
    def moe(x, w, *, BLOCK_SIZE_M=64, BLOCK_SIZE_N=64, BLOCK_SIZE_K=64, GROUP_SIZE_M=1):
        takes(len(x) / BLOCK_SIZE_M + BLOCK_SIZE_M / len(x)), seen.append(BLOCK_SIZE_M)
        return x + 1

    with interpreting():
        assert command("tune --device cpu --op moe --dtype float16 --shape M=1..16,E=2,N=3")[0] == 0
        seen.clear()
        for tokens in range(1, 100):
            moe(**inputs({"M": tokens, "E": 2, "N": 3}, torch.float16, "cpu"))
    assert command("export --format sglang-moe --op moe --out", tmp_path)[0] == 0
    [path] = tmp_path.rglob("*.json")
    assert ([loaded(path)(tokens)["BLOCK_SIZE_M"] for tokens in range(1, 100)], set(seen)) == (seen, {2, 16, 64})


def timed_as(run, time_of):
    def timed(spec, config, arguments):
        takes(time_of(config))
        return run(spec, config, arguments)

    return timed
