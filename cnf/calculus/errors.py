"""Why a derivative is not given."""


class DerivativeError(ValueError):
    """A derivative does not exist, or would come out wrong, so it is refused."""


class UntraceableError(Exception):
    """Jets cannot follow this code, though autodiff may."""
