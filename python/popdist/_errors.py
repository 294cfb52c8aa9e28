"""The exceptions. The native module raises them by these names."""


class Error(RuntimeError):
    """The base of all that popdist raises about a job."""


class ConfigError(Error):
    """The environment does not describe a job that can run."""


class UsageError(Error, ValueError):
    """The arguments of a call are wrong."""


class Timeout(Error, TimeoutError):
    """The timeout of a process group or of a wait has passed."""


class JobFailed(Error):
    """An instance died, stayed away or made another call. Every later call raises it again."""

    def __init__(self, message: str, instance: int) -> None:
        super().__init__(message, instance)
        self.instance = instance
        """The instance to blame."""

    def __str__(self) -> str:
        return str(self.args[0])


class Regrouping(Exception):
    """An instance was lost, and the job goes on. `popdist.torch.Job` handles this itself."""
