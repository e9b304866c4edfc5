"""Problems in a short notation."""

from foretune.kernels.problem import Kind


def problem_of(op, dtype, shape):
    """`dtype` is as for `--dtype`, and may end with the names of the unkeyed sizes: `float32:+T+grid`."""
    typed, _, names = dtype.partition(":+")
    kind, unkeyed = Kind.parse(op, typed), names.split("+")
    if not names:
        return kind.at(tuple(shape))
    key = {f"size{number + 1}": size for number, size in enumerate(shape[: -len(unkeyed)])}
    return kind.with_sizes(key, dict(zip(unkeyed, shape[len(key) :], strict=True)))
