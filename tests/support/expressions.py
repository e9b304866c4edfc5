from foretune.kernels.ops.elementwise_gradients import elementwise_op
from foretune.kernels.ops.expression_op import read_definition


def define(function):
    """The elementwise op of a function, as a user's would be, but not registered."""
    return elementwise_op(read_definition(function))
