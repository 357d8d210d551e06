"""The exceptions for anything that a user can cause."""


class TreeLRError(Exception):
    """Bad input, or a model that cannot be exported exactly. The message says what, where and the next step."""


class ParityError(TreeLRError):
    """The graph and the Python model disagree. The message shows the worst row."""
