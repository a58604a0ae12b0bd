import socket

import pytest


@pytest.fixture
def port():
    """Bound but not listening: the system gives it to no other program, and the job under test can listen on it."""
    with socket.socket() as held:
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]
