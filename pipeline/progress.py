"""The callback interface through which a run reports its progress."""


class Progress:
    """Ignores all reports by default. Subclasses must be thread-safe."""

    def report_progress(self, step: str, completed: float, total: int) -> None:
        """Report that `completed` of the `total` images or queries of `step` are finished."""

    def report_message(self, message: str) -> None:
        """Report an event that should not wait for the final report, such as a stopped target."""
