"""The failures that call for a response of their own."""

from mpcore.errors import CheckpointError


class DamagedCheckpointError(CheckpointError):
    """Files are missing, cut short or changed, so a resume may fall back. An I/O error or a timeout is not damage."""


class StalledError(CheckpointError):
    """Storage has stopped answering. The operation may yet go through, so nothing is cleaned up after it."""


class LostContactError(CheckpointError):
    """Another rank has ended, so the cause lies there."""
