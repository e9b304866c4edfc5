"""The same models in other runtimes, in this process and on as many threads as torch has."""

import contextlib
import itertools
import sys
import tempfile
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import Tensor

from foretune.autotune.benchmarks.networks import GENERATED, LONG_CONTEXT, Decode, Prefill
from foretune.autotune.benchmarks.steps import Step
from foretune.autotune.tables import say


def in_onnx_runtime(model: torch.nn.Module, tensors: Sequence[Tensor]) -> dict[str, Step]:
    """`model` exported for these shapes, with all graph optimisations on."""
    if not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        say("ONNX Runtime is left out: it needs the `bench` extra, or `pip install onnxruntime onnxscript`")
        return {}
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its threads spin within a run as usual. After it, they would take the cores from the next contender.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        path = Path(folder, "model.onnx")
        torch.onnx.export(model, tuple(tensors), path, dynamo=True, external_data=False, verbose=False)
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    inputs = {each.name: x.numpy() for each, x in zip(session.get_inputs(), tensors, strict=True)}
    return {"onnx": lambda: torch.from_numpy(session.run(None, inputs)[0])}


def in_llama_cpp(network: Prefill, count: int) -> dict[str, Step]:
    """The steps of `network.feed(count)`. llama.cpp runs on torch's OpenMP threads, so no second pool spins."""
    if not all(map(find_spec, ("llama_cpp", "gguf"))):
        say("llama.cpp is left out: it needs `pip install llama-cpp-python gguf`")
        return {}
    import gguf
    import llama_cpp

    tokens, threads = network.prose(count + GENERATED)[0].tolist(), torch.get_num_threads()
    decodes, is_bfloat16 = isinstance(network, Decode), network.model.dtype == torch.bfloat16
    # Its quickest settings for each case, as measured on a Zen 4.
    flash = not (decodes and (is_bfloat16 or count >= LONG_CONTEXT))
    cache = gguf.GGMLQuantizationType["BF16" if decodes and is_bfloat16 else "F16"]
    options = {"flash_attn": flash, "type_k": cache, "type_v": cache, "n_threads": threads, "n_threads_batch": threads}
    with tempfile.TemporaryDirectory() as folder:
        _write_gguf(network.model, path := f"{folder}/model.gguf")
        llama = llama_cpp.Llama(path, n_ctx=len(tokens), use_mmap=False, verbose=False, **options)
    spans = [(start, start + 1) for start in range(count, len(tokens))] if decodes else [(0, count)]
    llama.eval(tokens[: spans[0][0]])
    upcoming = itertools.cycle(spans)

    def step() -> Tensor:
        llama.n_tokens, end = next(upcoming)  # It forgets the tokens after these.
        llama.eval(tokens[llama.n_tokens : end])
        logits = llama_cpp.llama_get_logits_ith(llama.ctx, -1)
        return torch.tensor(numpy.ctypeslib.as_array(logits, (1, 1, llama.n_vocab())))

    return {"llama.cpp": step}


def _write_gguf(model: Any, path: str) -> None:
    """A LLaMA's weights with their own bits, and no tokenizer."""
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    types = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}
    for name, weight in model.named_parameters():
        # llama.cpp takes a norm's weight only in float32.
        values = weight.detach() if weight.dim() == 2 else weight.detach().float()
        if "q_proj" in name or "k_proj" in name:
            # It rotates neighbouring elements of a head, where transformers pairs the head's two halves.
            values = values.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        kind = gguf.GGMLQuantizationType[types[values.dtype]]
        writer.add_tensor(names.get_name(name, [".weight"]), values.view(torch.uint8).numpy(), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
