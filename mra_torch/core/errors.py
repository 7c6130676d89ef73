"""The errors that mra_torch raises on purpose."""


class MRAError(Exception):
    """A failure whose message says all there is to say; train.py prints it without a traceback."""


class InputError(MRAError, ValueError):
    """The data or an option cannot be used. The message names the cause and the way out."""


class FitError(MRAError, RuntimeError):
    """A fit gave no usable answer."""


class OutputError(MRAError, OSError):
    """A file could not be written."""
