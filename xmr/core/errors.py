"""The errors that xmr reports to users without a traceback."""


class UserError(Exception):
    """A mistake the user can fix. The message names the cause and the fix in one or two lines."""


class NotFound(UserError):
    """A dataset, model or item that does not exist."""


class TooLarge(UserError):
    """Input past a stated limit."""


class RunError(Exception):
    """Work that failed for a known reason outside the user's input, such as a full disk."""
