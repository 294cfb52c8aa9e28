"""PopART's logger, on Python's `logging`. The runtime itself writes nothing to it."""

import logging

from popart._errors import popart_exception

LEVELS = {
    "TRACE": logging.DEBUG,
    "DEBUG": logging.DEBUG,
    "INFO": logging.INFO,
    "WARN": logging.WARNING,
    "ERR": logging.ERROR,
    "CRITICAL": logging.CRITICAL,
    "OFF": logging.CRITICAL + 1,
}


class Logger:
    __slots__ = ("_logger", "critical", "debug", "error", "info", "warn")

    def __init__(self, name: str) -> None:
        logger = self._logger = logging.getLogger(name)
        self.debug, self.info, self.warn = logger.debug, logger.info, logger.warning
        self.error, self.critical = logger.error, logger.critical

    def setLevel(self, level: str) -> None:
        if level not in LEVELS:
            raise popart_exception(f"{level!r} is not one of {', '.join(LEVELS)}")
        self._logger.setLevel(LEVELS[level])


def getLogger(name: str = "all") -> Logger:
    return Logger("popart" if name == "all" else f"popart.{name}")
