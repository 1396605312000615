"""PopXL's own exception."""


class UndefinedValue(Exception):
    """A tensor's IPU or tile set is asked for before anything has settled it."""
