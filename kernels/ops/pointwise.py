"""The path under which released pickles name a user's op."""

from types import SimpleNamespace


class Elementwise(SimpleNamespace):
    """The fields that such a pickle holds. `user_ops._restore` defines the op again from them."""
