"""The one way in which a build fails."""


class BuildError(SystemExit):
    """Ends the build with a message and no traceback."""

    def __init__(self, message: str) -> None:
        super().__init__(f"error: {message}")
