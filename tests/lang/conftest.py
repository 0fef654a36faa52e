import logging

import pytest


@pytest.fixture
def messages():
    """What asrkit logs, whether or not a program has sent its logging to the terminal."""
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logger = logging.getLogger("asrkit.lang")
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    yield lines
    logger.removeHandler(handler)
    logger.setLevel(logging.NOTSET)
