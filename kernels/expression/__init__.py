"""Scalar expressions: the one form in which an op's math is written, for every backend."""

from foretune.kernels.expression.program import Program, Step, Terms, trace
from foretune.kernels.expression.value import Term, Value

__all__ = ["Program", "Step", "Term", "Terms", "Value", "trace"]
