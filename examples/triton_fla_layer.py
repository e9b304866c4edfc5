"""The start-up and step time of a flash-linear-attention layer, with Triton's autotuner and with Foretune.

It needs a GPU and `pip install fla-core`. Without `--compare` it trains for one step, and knows nothing of Foretune.

    foretune tune --out tuned_configs -- python examples/triton_fla_layer.py
    FORETUNE_CONFIG_DIR=tuned_configs python examples/triton_fla_layer.py --compare

Each side is a new process with an empty compile cache. With `--keep-cache` they use Triton's own, so that what is left
of the start-up is timing and not compiling. Steps are timed in rounds that alternate between the two processes.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time

import torch
import triton

BATCH, LENGTH, HEADS, HEAD_SIZE = 8, 4096, 16, 128
ROUNDS, STEPS_PER_ROUND = 15, 10


class DeltaNet(torch.nn.Module):
    def __init__(self):
        super().__init__()
        width = HEADS * HEAD_SIZE
        self.qkv = torch.nn.Linear(width, 3 * width, bias=False)
        self.beta = torch.nn.Linear(width, HEADS, bias=False)
        self.out = torch.nn.Linear(width, width, bias=False)

    def forward(self, x):
        from fla.ops.delta_rule import chunk_delta_rule

        q, k, v = torch.nn.functional.silu(self.qkv(x)).unflatten(-1, (3, HEADS, HEAD_SIZE)).unbind(-3)
        mixed, _ = chunk_delta_rule(q, k, v, self.beta(x).sigmoid(), use_qk_l2norm_in_kernel=True)
        return self.out(mixed.flatten(-2))


def train(is_driven):
    """Print the seconds of the first step and how many configs Triton timed, then a round's for each line of input."""
    import fla.ops.delta_rule  # noqa: F401  Importing is no part of the first step.

    torch.manual_seed(0)
    layer = DeltaNet().to("cuda", torch.bfloat16)
    x = torch.randn(BATCH, LENGTH, HEADS * HEAD_SIZE, device="cuda", dtype=torch.bfloat16)
    timed, tritons = [], triton.runtime.Autotuner._bench
    triton.runtime.Autotuner._bench = lambda *args, **kwargs: timed.append(1) or tritons(*args, **kwargs)

    def seconds(steps):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(steps):
            layer.zero_grad()
            layer(x).float().square().mean().backward()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / steps

    print("result", seconds(1), len(timed), layer.qkv.weight.grad.float().norm().item(), flush=True)
    for _ in sys.stdin if is_driven else ():
        print("result", seconds(STEPS_PER_ROUND), flush=True)


def answer(process):
    for line in process.stdout:
        if line.startswith("result "):
            return [float(word) for word in line.split()[1:]]
    sys.exit(f"{' '.join(process.args)} failed")


def compare(keep_cache):
    program = [sys.executable, __file__, "--driven"]
    commands = {"Foretune": [sys.executable, "-m", "foretune", "run", "--", *program], "Triton": program}
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}")
    processes = {}
    with tempfile.TemporaryDirectory() as caches:
        for name, command in commands.items():
            # A machine that is new to the layer has none of the timings that the library keeps on disk either.
            environment = os.environ | {"FORETUNE_MODE": "strict", "FLA_CACHE_RESULTS": "0"}
            environment |= {} if keep_cache else {"TRITON_CACHE_DIR": os.path.join(caches, name)}
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
            processes[name] = subprocess.Popen(command, env=environment, **pipes)
            first, timed, norm = answer(processes[name])
            print(f"{name}: first step {first:.2f} s, {timed:.0f} configs timed, gradient norm {norm:.5g}", flush=True)
        steps = {name: [] for name in processes}
        for number in range(ROUNDS):
            for name in sorted(processes, reverse=number % 2):
                print(file=processes[name].stdin)
                steps[name] += answer(processes[name])
        for name, process in processes.items():
            process.communicate()
            print(f"{name}: step {statistics.median(steps[name]) * 1e3:.3f} ms")
    low, middle, high = statistics.quantiles(a / b for a, b in zip(steps["Triton"], steps["Foretune"], strict=True))
    print(f"Triton's step over Foretune's: {middle:.3f}x (quartiles {low:.3f} to {high:.3f})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--compare", action="store_true")
    parser.add_argument("--keep-cache", action="store_true")
    parser.add_argument("--driven", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("this example measures a GPU, and torch finds none")
    compare(args.keep_cache) if args.compare else train(args.driven)
