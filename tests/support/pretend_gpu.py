"""Runs a command and its children on a stand-in H100, with the interpreter's values and scripted times.

    python tests/support/pretend_gpu.py foretune tune --out /tmp/configs -- python program.py

CPU tensors count as the GPU's. A launch takes the `scripted_time` of its config, which is no measurement, so a file
made here must never be committed. If PRETEND_GPU_LOG names a file, each launch that isn't a warm-up adds a JSON line
to it, with the process, the kernel, its constexprs and options, and whether it is being timed.
"""

import contextlib
import functools
import hashlib
import json
import os
import sys
from pathlib import Path

_for_good = contextlib.ExitStack()


def scripted_time(kernel, settings):
    """Microseconds for a launch of the function called `kernel` with these constexprs and options.

    Two launches that differ in a whole number almost always differ by more than the finals' margin.
    """
    numbers = sorted((name, value) for name, value in settings.items() if type(value) is int and name != "num_ctas")
    return 10 * 1.05 ** (hashlib.sha256(repr((kernel, numbers)).encode()).digest()[0] % 128)


def pretend():
    """Make this process's GPU the stand-in, from now on."""
    import torch
    import triton

    from foretune.autotune.selftest import checks
    from foretune.autotune.verify import verifier
    from foretune.kernels.backends.base import Timer
    from foretune.kernels.backends.gpu.backend import BACKEND
    from support.recording_driver import interpreting

    gpu = _for_good.enter_context(interpreting())
    interpreted, latest, is_timing = triton.JITFunction.run, [], []

    def run(kernel, *args, **kwargs):
        if not kwargs["warmup"]:
            given = (
                {p.name: p.default for p in kernel.params} | dict(zip(kernel.arg_names, args, strict=False)) | kwargs
            )
            names = [p.name for p in kernel.params if p.is_constexpr] + ["num_warps", "num_stages"]
            names += [name for name in kwargs if name not in kernel.arg_names and name.startswith("BLOCK_")]
            settings = {name: given[name] for name in names if type(given.get(name)) in (int, bool, str)}
            latest[:] = kernel.__name__, settings
            if path := os.environ.get("PRETEND_GPU_LOG"):
                line = {"pid": os.getpid(), "kernel": kernel.__name__, "settings": settings, "timed": bool(is_timing)}
                if "arg_KV_NUM_BLKS" in given:  # Flex attention's mask.
                    line["blocks"] = int(sum(given.get(f"arg_{kind}KV_NUM_BLKS").sum() for kind in ("", "FULL_")))
                with open(path, "a") as log:
                    log.write(json.dumps(line) + "\n")
        # It refuses to run where older Tritons compile one of its kernels wrongly, and nothing is compiled here.
        if module := sys.modules.get("fla.ops.common.chunk_o"):
            module.TRITON_ABOVE_3_7_1 = True
        # What is timed has been checked, and the interpreter is slow.
        return None if is_timing else interpreted(kernel, *args, **kwargs)

    class ScriptedTimer(Timer):
        def sampler(self, call, tensors):
            latest[:], launches, is_timing[:] = ("torch", {}), len(gpu.launches), [True]
            try:
                call(*tensors)
            finally:
                is_timing.clear()
            for launch in gpu.launches[launches:]:  # One of Foretune's own.
                latest[:] = launch.source, {"num_warps": launch.warps}
            return functools.partial(scripted_time, *latest)

    def do_bench(call, quantiles):
        """What Triton's own autotuner times with, in milliseconds."""
        return [ScriptedTimer().sampler(call, ())() / 1e3] * len(quantiles)

    triton.JITFunction.run, gpu.get_benchmarker = run, lambda: do_bench
    # Checks that fill an H100 would take the interpreter minutes for each config.
    verifier._MOST_TRAFFIC, checks._FEW_LONG_ROWS = 512, (3, 4099)
    type(BACKEND).timer = lambda self, device: ScriptedTimer()
    # What libraries ask on import.
    torch.cuda.get_device_name = lambda device=None: gpu.models[0].name
    torch.cuda.get_device_capability = lambda device=None: (9, 0)
    torch.cuda.device_count = lambda: 1


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    here = Path(__file__).resolve().parent
    folders = [str(here / "pretend_startup"), *filter(None, [os.environ.get("PYTHONPATH")]), str(here.parent)]
    # So that `python` and `foretune` are this environment's, whether or not it is activated.
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    os.execvpe(sys.argv[1], sys.argv[1:], os.environ | {"PYTHONPATH": os.pathsep.join(folders), "PATH": path})
