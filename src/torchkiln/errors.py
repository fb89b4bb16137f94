"""One class for each exit code. Only `cli` turns an error into an exit code."""


class KilnError(Exception):
    """A failure that the user can act on: its cause, and the fix where one is known."""

    exit_code = 1

    def __init__(self, message: str, fix: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.fix = fix


class Failed(KilnError):
    """A build, test, audit or gate failed, or nothing fits."""

    exit_code = 1


class BadInput(KilnError):
    """Bad usage, recipe or input file."""

    exit_code = 2


class Unavailable(KilnError):
    """The machine or the network lacks something."""

    exit_code = 3


class NotFound(Unavailable):
    """The host answered, and has no such file."""


class Forbidden(NotFound):
    """HTTP 403. S3 also answers so for a file that is missing."""


class Interrupted(Unavailable):
    """Another attempt may succeed."""

    retry_after: float = 0  # the seconds that the host asked us to wait


class Stalled(Interrupted):
    """The host took the request, and then sent next to nothing."""


class Unreachable(Interrupted):
    """No connection could be made: the machine may be offline, or behind a firewall."""


class Offline(Unreachable):
    """The user has said that nothing may be contacted."""

    FIX = "run the same command once without --offline or TORCHKILN_OFFLINE, where there is a network"


def disk_full(cause: str) -> Unavailable:
    return Unavailable(
        f"not enough disk space ({cause})",
        "free some (`torchkiln cache prune --max-size 0`), or point TORCHKILN_CACHE at a larger disk",
    )
