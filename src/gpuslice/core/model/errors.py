"""Errors whose message is written for the user and shown without a traceback."""


class InputError(Exception):
    """A file, flag or machine that we cannot work with."""


class InvalidRequest(InputError):
    """A request that no cluster could honour as written."""
