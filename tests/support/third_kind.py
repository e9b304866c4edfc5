"""A kind of kernel that Foretune has never heard of. Run as a script, this is a program that calls it."""

import torch

from foretune.kernels.configs.lookup import choose_knobs
from foretune.kernels.ops.registry import register
from foretune.kernels.problem import Kind
from foretune.kernels.spec import KernelSpec

DROPS_THE_TAIL = 77


class RowSums(KernelSpec):
    """Sums the rows of a matrix, a chunk of them at a time."""

    name, version = "row_sums", "first"

    def __init__(self):
        self.prepared, self.chunks = [], []

    def __call__(self, x, negate=False):
        arguments = {"x": x, "negate": negate}
        return self.run(choose_knobs(self, self._problem(len(x), negate), x.device, arguments), arguments)

    def _problem(self, rows, negate):
        return Kind.of(self.name, "float32", {"negate": str(negate)}).with_sizes({"rows": rows})

    def problems(self, dtypes, shapes):
        return [self._problem(rows, False) for (rows,) in shapes or [(100,)]]

    def space(self, problem, model):
        return [{"chunk": chunk} for chunk in (1, 50, DROPS_THE_TAIL)]

    def default(self, problem, model):
        return {"chunk": 1}

    def fingerprint(self, problem, model):
        return self.version

    def prepare(self, problem, config, device, example=None):
        self.prepared.append((problem.sizes, config["chunk"]))

    def arguments(self, problem, device):
        return {"x": torch.randn(*problem.shape, 8, device=device), "negate": problem.settings["negate"] == "True"}

    def run(self, config, arguments):
        x, chunk = arguments["x"], config["chunk"]
        self.chunks.append(chunk)
        sums = torch.cat([part.sum(1) for part in x.split(chunk)])
        sums[chunk:] *= chunk != DROPS_THE_TAIL
        return -sums if arguments["negate"] else sums


row_sums = register(RowSums())

if __name__ == "__main__":
    row_sums(torch.randn(300, 8), negate=True)
