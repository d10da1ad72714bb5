"""The errors that the embedded broker raises."""


class BrokerError(Exception):
    """The broker could not start. The message is for people, and says what to do next."""


class DiskFull(BrokerError):
    """It can start once there is room."""
