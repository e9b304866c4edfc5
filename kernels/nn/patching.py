"""`patch` and `unpatch`.

A module is swapped by changing its class. It stays the same object, with the same parameters, hooks and
attributes, so whatever refers to it or to them is unaffected.
"""

import functools
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import MethodType

from torch import nn

from foretune.kernels.errors import UsageError
from foretune.kernels.nn import foreign_attention
from foretune.kernels.nn.foreign import difference, is_known, replacement_for
from foretune.kernels.nn.norm_probe import may_be_rms_norm
from foretune.kernels.nn.outlook import Outlook, files_for, outlook_for
from foretune.kernels.nn.standing_in import MARK, SUBCLASSES
from foretune.kernels.observe import hook
from foretune.kernels.torch_internals import as_in_a_new_thread, never_compiled_alone


@dataclass(frozen=True)
class PatchReport:
    """What `patch` or `unpatch` did. Keys are as in `named_modules`."""

    swapped: dict[str, str] = field(default_factory=dict)
    """Each swapped module's class name."""
    skipped: dict[str, str] = field(default_factory=dict)
    """Why a module that is like one we know was left as it is."""
    left: dict[str, str] = field(default_factory=dict)
    """The class names of the modules that have no equivalent. One that only holds others isn't listed."""
    attending: dict[str, str] = field(default_factory=dict)
    """The class names of transformers' layers whose `sdpa` attention is changed. They keep their classes."""

    # Not a field, so that `dataclasses.asdict` gives plain data.
    @functools.cached_property
    def _outlooks(self) -> dict[str, Outlook]:
        return {}

    @property
    def kernels(self) -> dict[str, str]:
        """Whose kernels each swapped module will run with no gradients, by the files and the mode as they are now."""
        words = {outlook: str(outlook) for outlook in set(self._outlooks.values())}
        return {name: words[outlook] for name, outlook in self._outlooks.items()}

    def __str__(self) -> str:
        lines, kernels = [f"swapped {_counted(self.swapped.values()) or 'nothing'}"], self.kernels
        for words in dict.fromkeys(kernels.values()):
            lines.append(f"  {_counted(self.swapped[name] for name in kernels if kernels[name] == words)}: {words}")
        if self.attending:
            lines.append(f"  and the attention of {_counted(self.attending.values())}, on a CPU with no gradients")
        for reason, count in Counter(self.skipped.values()).items():
            first = next(name for name, other in self.skipped.items() if other == reason) or "the model"
            lines.append(f"skipped {first}{f' and {count - 1} more' if count > 1 else ''}: {reason}")
        if self.left:
            lines.append(f"left to torch: {_counted(self.left.values())}")
        return "\n".join([*lines, *files_for(self._outlooks.values())])


def _counted(names: Iterable[str]) -> str:
    return ", ".join(f"{count} {name}" for name, count in Counter(names).most_common())


@never_compiled_alone
def patch(model: nn.Module) -> PatchReport:
    """Make the modules of `model` that Foretune has an equivalent for run its kernels, in place."""
    report = PatchReport()
    # Modules are tried on real numbers, which no tracer, fake mode or autocast of the caller's may touch.
    with as_in_a_new_thread(), hook.unseen():
        for name, module in _modules(model, "patch"):
            kind, is_leaf = type(module), not list(module.children())
            if may_be_rms_norm(kind) and not is_leaf:
                continue  # A whole layer, such as `Wav2Vec2EncoderStableLayerNorm`.
            if foreign_attention.MARK not in vars(module) and foreign_attention.looks_attention_up(kind):
                vars(module)[foreign_attention.MARK], report.attending[name] = foreign_attention.Mark(), kind.__name__
            known = next(filter(is_known, kind.__mro__), None)
            if known is None:
                if is_leaf or list(module.parameters(recurse=False)):
                    report.left[name] = kind.__name__
            elif known is not kind:
                if SUBCLASSES.get(known) is not kind and MARK not in vars(module):
                    report.skipped[name] = f"{kind.__name__} is an unknown subclass of {known.__name__}"
            elif "forward" in vars(module) and not _saved_forwards(module):
                report.skipped[name] = "its forward has been replaced"
            elif how := difference(module):
                report.skipped[name] = f"this {kind.__name__} {how}"
            else:
                _change_class(module, replacement_for(kind))
                vars(module)[MARK] = True
                report.swapped[name], report._outlooks[name] = kind.__name__, outlook_for(module, model)
    return report


def unpatch(model: nn.Module) -> PatchReport:
    """Give the modules that `patch` swapped their own classes back."""
    report = PatchReport()
    for name, module in _modules(model, "unpatch"):
        if vars(module).pop(foreign_attention.MARK, None):
            report.attending[name] = type(module).__name__
        if MARK not in vars(module):
            continue
        kind = type(module)
        original = kind.__bases__[0]
        if SUBCLASSES.get(original) is kind:
            _change_class(module, original)
            vars(module).pop(MARK, None)
            report.swapped[name] = original.__name__
        else:
            report.skipped[name] = f"it has become a {kind.__name__} since it was patched; undo that first"
    return report


def _modules(model: nn.Module, verb: str) -> Iterator[tuple[str, nn.Module]]:
    if not isinstance(model, nn.Module):
        given = f"the class {model.__name__}" if isinstance(model, type) else f"a {type(model).__name__}"
        raise UsageError(f"{verb} takes a torch.nn.Module, not {given}")
    yield from model.named_modules()


def _change_class(module: nn.Module, kind: type[nn.Module]) -> None:
    for attribute in _saved_forwards(module):
        vars(module)[attribute] = MethodType(kind.forward, module)
    module.__class__ = kind


def _saved_forwards(module: nn.Module) -> list[str]:
    """The attributes that hold the module's own bound `forward`, as wrappers such as accelerate's leave it."""
    return [
        attribute
        for attribute, value in vars(module).copy().items()
        if isinstance(value, MethodType) and value.__self__ is module and value.__func__ is type(module).forward
    ]
