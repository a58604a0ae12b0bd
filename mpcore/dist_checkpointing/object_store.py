"""S3, Google Cloud Storage and Azure, through obstore, which takes credentials from the usual variables."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from mpcore.dist_checkpointing.group import note_progress
from mpcore.dist_checkpointing.stores import Reader, Store
from mpcore.errors import CheckpointError

try:
    from obstore import exceptions
    from obstore.store import from_url
except ImportError as error:
    raise CheckpointError("checkpoints at a URL need obstore: pip install obstore") from error

_DELETES_A_REQUEST = 1000


@contextmanager
def _as_os_errors() -> Iterator[None]:
    try:
        yield
    except exceptions.BaseError as error:
        message = str(error).partition("\n")[0]
        if isinstance(error, exceptions.PermissionDeniedError | exceptions.UnauthenticatedError):
            raise PermissionError(message) from error
        raise OSError(message) from error


class ObjectStore(Store):
    def __init__(self, url: str) -> None:
        self.root = url.rstrip("/")
        scheme, _, rest = self.root.partition("://")
        bucket, _, prefix = rest.partition("/")
        self._prefix = f"{prefix}/" if prefix else ""
        try:
            self._client: Any = from_url(f"{scheme}://{bucket}", retry_config={"max_retries": 2})
        except (exceptions.BaseError, ValueError) as error:
            raise CheckpointError(f"cannot open {url}: {str(error).splitlines()[0]}") from error

    def sibling(self, suffix: str) -> Store:
        if not self._prefix:  # the name with a suffix would be another bucket, perhaps a stranger's
            raise CheckpointError(f"cannot replace {self}: it is a whole bucket; save into a folder of it")
        return super().sibling(suffix)

    @_as_os_errors()
    def _open(self, name: str, start: int, size: int) -> tuple[Reader, int]:
        try:
            result = self._client.get(self._prefix + name, options={"range": (start, start + size)})
        except exceptions.GenericError:
            file_size = self._size(name)
            if file_size is None or file_size > start:
                raise
            return io.BytesIO(), file_size  # the range lies past the end
        file_size = result.meta["size"]
        return io.BytesIO(result.bytes()), file_size

    @_as_os_errors()
    def _size(self, name: str) -> int | None:
        with suppress(FileNotFoundError):
            return self._client.head(self._prefix + name)["size"]
        return None

    @_as_os_errors()
    def _entries(self) -> list[str]:
        listing = self._client.list_with_delimiter(self._prefix or None)
        paths = [*listing["common_prefixes"], *(item["path"] for item in listing["objects"])]
        return [path.removeprefix(self._prefix) for path in paths if path.startswith(self._prefix)]

    @_as_os_errors()
    def _write(self, name: str, parts: Sequence[Any]) -> None:
        self._client.put(self._prefix + name, b"".join(parts), use_multipart=False)

    @_as_os_errors()
    def _delete(self, names: list[str]) -> None:
        try:
            for start in range(0, len(names), _DELETES_A_REQUEST):
                self._client.delete([self._prefix + name for name in names[start : start + _DELETES_A_REQUEST]])
                note_progress()
        except FileNotFoundError:  # S3 ignores absent objects, but the other stores stop at them
            for name in names:
                with suppress(FileNotFoundError):
                    self._client.delete(self._prefix + name)
                note_progress()

    @_as_os_errors()
    def _move(self, target: "ObjectStore", marker: str) -> None:
        names = [item["path"].removeprefix(self._prefix) for item in self._client.list(self._prefix).collect()]
        for name in sorted(names, key=lambda name: name == marker):
            self._client.copy(self._prefix + name, target._prefix + name)
            note_progress()
        self._delete([marker])
        self._delete(names)
