"""What can go wrong in asking a model."""

from covey.protocol import CoveyError


class ModelFailed(CoveyError):
    """No model answered, after the retries and the fallbacks."""


class ModelRefused(ModelFailed):
    """The model, or its provider's filter, declined. Asking again would not help."""


class Stopped(CoveyError):
    """A limit was reached. Callers see a reply that is "stopped", with this as its reason."""
