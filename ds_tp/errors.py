"""The errors that commands print as one message, without a traceback."""


class UserError(ValueError):
    """A mistake in the user's config, data or command. Commands exit with status 2."""


class RunError(RuntimeError):
    """A run that cannot go on for a known reason, such as a full disk. Commands exit with status 1."""


class CollectiveError(RunError):
    """A collective timed out or lost a peer. This is often only a consequence of another rank's error."""
