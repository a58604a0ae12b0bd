"""The one failure that a resume may fall back from."""

from mpcore.errors import CheckpointError


class DamagedCheckpointError(CheckpointError):
    """Files are missing, cut short or changed. An I/O error or a timeout is not damage."""
