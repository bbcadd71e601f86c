"""The one error that sigmaview raises on purpose."""


class SigmaviewError(Exception):
    """A problem that the user can mend. The message gives the cause and the remedy in a line or two."""
