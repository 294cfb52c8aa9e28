"""The exception. The native module raises it by this name."""


class popart_exception(Exception):
    """A mistake in a model, an option or the data, or something that the runtime lacks."""
