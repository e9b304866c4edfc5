"""One set of arguments for a user's kernel: running a config on copies of them, and judging what it did."""

import itertools
from collections.abc import Container, Iterator

import torch
from torch import Tensor

from foretune.autotune.failures import WrongResultError, first_line
from foretune.autotune.targets.base import Timed
from foretune.autotune.verify.closeness import Expected, poison
from foretune.autotune.verify.copies import Memory, same_bits
from foretune.kernels.errors import CompileError, DefinitionError, ForetuneError
from foretune.kernels.triton_kernels.definition import Output, Tunable
from foretune.kernels.triton_kernels.keys import Arguments, tensors_in
from foretune.kernels.triton_kernels.launcher import MAX_ATTEMPTS
from foretune.kernels.triton_kernels.pruning import TritonConfig


class LaunchCase:
    """The outputs are those that the reference returns, or else those that the default config changes."""

    def __init__(self, tunable: Tunable, arguments: Arguments, slack: float = 0.0) -> None:
        self._tunable, self._memory = tunable, Memory(arguments, slack)
        self.arguments = self._memory.bind(self._memory.pristine)
        self._pristine = _tensors(self.arguments)
        self._poisoned: list[Output] = []
        declared = {*tunable.reset_to_zero, *tunable.restore_value}
        values = self._from_reference() if tunable.reference else self._from_default()
        self._expected = {
            output: Expected(value, self._pristine[output].dtype, tunable.tolerance) for output, value in values.items()
        }
        self._writable = set(values)
        if tunable.reference:
            # An output that shares its memory with an input is read as well as written.
            read = {_storage(x) for output, x in self._pristine.items() if output not in values}
            self._poisoned = [
                output
                for output in values
                if output[0] not in declared and _storage(self._pristine[output]) not in read
            ]
            self._writable |= {o for o, x in self._pristine.items() if o[0] in declared or _is_uninitialised(x)}
        # A launch zeroes nothing. If `inputs` doesn't either and the default config is right all the same, the
        # program works today, and a winner that needs the zeros would break it.
        self._unzeroed = {
            name for (name, _), x in self._pristine.items() if name in tunable.reset_to_zero and _is_uninitialised(x)
        }
        if self._unzeroed and not self._default_passes():
            self._unzeroed = set()

    def check(self, config: TritonConfig) -> None:
        """Raise a `WrongResultError` unless `config` writes the right outputs and nothing else."""
        arenas = self._memory.copy()
        arguments = self._memory.bind(arenas)
        after = _tensors(arguments)
        for output in self._poisoned:
            _poison(after[output], self._expected[output].value)
        self._prepare(config, arguments, self._unzeroed)
        snapshot = [arena.clone() for arena in arenas]
        self._launch(config, arguments)
        for output, expected in self._expected.items():
            if mismatch := expected.mismatch(after[output]):
                hint = ""
                if output in self._poisoned and not _is_uninitialised(self._pristine[output]):
                    hint = "; if the kernel relies on what it held, list it in reset_to_zero or restore_value"
                elif output[0] in self._unzeroed:
                    hint = "; a launch doesn't zero it, so use torch.zeros in inputs= and where you launch"
                raise WrongResultError(f"{output[0]}: {mismatch}{hint}")
        before = _tensors(self._memory.bind(snapshot))
        for output in self._writable:
            after[output].copy_(before[output])
        if not all(map(torch.equal, arenas, snapshot)):
            changed = [output[0] for output in after if not same_bits(after[output], before[output])]
            if not changed:
                raise WrongResultError("it wrote outside its tensors")
            hint = "; if that is an output, return it from the reference" if self._tunable.reference else ""
            raise WrongResultError(f"it changed its input {changed[0]}{hint}")

    def timed(self, config: TritonConfig) -> Timed:
        """As in Triton's autotuner, the time includes the hooks and putting tensors back."""
        restored = [output for output in self._pristine if output[0] in self._tunable.restore_value]

        def call(*arenas: Tensor) -> None:
            arguments = self._memory.bind(arenas)
            tensors = _tensors(arguments) if restored else {}
            for output in restored:
                tensors[output].copy_(self._pristine[output])
            self._prepare(config, arguments)
            self._launch(config, arguments)
            if self._tunable.post_hook:
                self._tunable.post_hook({**arguments, **config.all_kwargs()}, exception=None)

        return Timed(call, tuple(self._memory.copy()))

    def _default_passes(self) -> bool:
        for config in self._defaults(MAX_ATTEMPTS):
            try:
                self.check(config)
            except CompileError:
                continue
            except WrongResultError:
                break
            return True
        return False

    def _prepare(self, config: TritonConfig, arguments: Arguments, unzeroed: Container[str] = ()) -> None:
        tunable = self._tunable
        tunable.run_config_hook(config, arguments)
        if tunable.pre_hook:
            tunable.pre_hook({**arguments, **config.all_kwargs()})
        else:
            for tensor in tensors_in([arguments.get(name) for name in tunable.reset_to_zero if name not in unzeroed]):
                tensor.zero_()

    def _launch(self, config: TritonConfig, arguments: Arguments) -> None:
        from triton.errors import TritonError

        from foretune.kernels.backends.gpu.compiler import cause_of

        try:
            # The arguments include the signature's defaults, which a config overrides.
            self._tunable.kernel.run(**{**arguments, **config.all_kwargs()})
        except Exception as error:
            if self._tunable.post_hook:
                self._tunable.post_hook({**arguments, **config.all_kwargs()}, exception=error)
            if isinstance(error, TritonError):
                raise CompileError(cause_of(error)) from error
            raise

    def _defaults(self, count: int) -> Iterator[TritonConfig]:
        return itertools.islice(self._tunable.candidates.defaults(self.arguments), count)

    def _from_reference(self) -> dict[Output, Tensor]:
        arguments = self._memory.bind(self._memory.copy())
        for config in self._defaults(1):
            self._prepare(config, arguments)
        try:
            with torch.no_grad():
                return self._tunable.expected(arguments)
        except ForetuneError:
            raise
        except Exception as error:
            raise DefinitionError(f"the reference of {self._tunable.name} failed: {first_line(error)}") from error

    def _from_default(self) -> dict[Output, Tensor]:
        cause = "no config is valid"
        for config in self._defaults(MAX_ATTEMPTS):
            arenas = self._memory.copy()
            arguments = self._memory.bind(arenas)
            self._prepare(config, arguments)
            before = _tensors(self._memory.bind([arena.clone() for arena in arenas]))
            try:
                self._launch(config, arguments)
            except CompileError as error:
                cause = f"no default config can be launched ({error})"
                continue
            changed = {o: x for o, x in _tensors(arguments).items() if not same_bits(x, before[o])}
            if changed:
                return changed
            cause = "the default config writes nothing"
            break
        raise DefinitionError(f"{cause}, so there is nothing to check against; give a reference=")


def _tensors(arguments: Arguments) -> dict[Output, Tensor]:
    return {(name, i): x for name, value in arguments.items() for i, x in enumerate(tensors_in(value))}


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _is_uninitialised(tensor: Tensor) -> bool:
    return tensor.dtype != torch.bool and same_bits(tensor, torch.full_like(tensor, poison(tensor.dtype)))


def _poison(tensor: Tensor, expected: Tensor) -> None:
    if tensor.dtype == torch.bool:
        tensor.copy_(~expected.view(tensor.shape))
    else:
        tensor.fill_(poison(tensor.dtype))
