"""Telling the user something that is no error."""

import logging

from torch import distributed as dist

_logger = logging.getLogger("truestep")


def notice(message: str) -> None:
    """Log a warning that holds on every rank, from the first rank alone."""
    if not (dist.is_available() and dist.is_initialized()) or dist.get_rank() == 0:
        _logger.warning(message)
