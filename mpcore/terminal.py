"""Text from users' files and paths, made safe to print."""

import re

# Control codes but for the tab and the line end, and the stand-ins for a file name's undecodable bytes.
_UNSAFE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def inert(text: str) -> str:
    """Spells out whatever would steer a terminal."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)
