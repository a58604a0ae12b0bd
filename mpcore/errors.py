"""Failures that a user can act on. The command line prints these as one message, with no traceback."""


class MpcoreError(Exception):
    """A failure whose message names its cause."""


class ConfigError(MpcoreError, ValueError):
    """A setting or a layout that cannot work."""


class DataError(MpcoreError, ValueError):
    """A corpus, a token file or a tokenizer that cannot be used."""


class CheckpointError(MpcoreError):
    """A checkpoint that cannot be saved or loaded."""


class DivergedError(MpcoreError):
    """Too many steps in a row had a non-finite gradient."""


class JobError(MpcoreError):
    """A rank died or stalled, or the job cannot run on this machine."""
