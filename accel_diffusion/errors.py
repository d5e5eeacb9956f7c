"""The errors that a user can act on. Each message names the cause and the remedy."""


class AccelDiffusionError(Exception):
    """The base of every error below."""


class InputError(AccelDiffusionError, ValueError):
    """An argument is wrong, past a limit, or not implemented."""


class ModelError(AccelDiffusionError, ValueError):
    """A checkpoint or adapter is missing, damaged or of a kind that cannot run."""


class BackendError(AccelDiffusionError, RuntimeError):
    """A backend is unavailable, or failed to build or run an engine."""


class OutOfMemoryError(AccelDiffusionError, RuntimeError):
    """The device has too little free memory for the request."""


class NonFiniteError(AccelDiffusionError, RuntimeError):
    """The model produced NaN or infinity."""
