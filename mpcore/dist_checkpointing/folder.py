"""The life of a checkpoint's folder. It is complete once it has a manifest.

While files are being written or deleted, a journal lists them, so that what a killed process left behind can be
removed without touching anything else.
"""

import uuid
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal

from mpcore.dist_checkpointing.errors import DamagedCheckpointError
from mpcore.dist_checkpointing.manifest import MANIFEST, SIZE_LIMIT, read_manifest
from mpcore.dist_checkpointing.stores import Store, is_inside
from mpcore.dist_checkpointing.torch_storage import METADATA, VALUES
from mpcore.errors import CheckpointError

JOURNAL = ".unfinished"
_REPLACEMENT, _REPLACED = ".replacement", ".replaced"
_DRAFT = f"{MANIFEST}.tmp"
RESERVED = (MANIFEST, _DRAFT, JOURNAL)


def status(store: Store) -> Literal["complete", "unfinished", "dcp", "other", "absent"]:
    if store.size(MANIFEST) is not None:
        return "complete"
    if store.size(JOURNAL) is not None:
        return "unfinished"
    if store.size(METADATA) is not None and store.size(VALUES) is None:  # with both, ours has lost its manifest
        return "dcp"
    return "other" if store.entries() else "absent"


def current(store: Store) -> Store:
    """Where this folder's checkpoint lies: beside it, if an overwrite stopped between its two moves."""
    if store.size(MANIFEST) is None:
        with suppress(CheckpointError):  # a bucket has no siblings, and access may be limited to the folder itself
            if all(store.sibling(suffix).size(MANIFEST) is not None for suffix in (_REPLACEMENT, _REPLACED)):
                return store.sibling(_REPLACEMENT)
    return store


def begin(store: Store, names: Sequence[str], overwrite: bool) -> tuple[str, str]:
    """Prepare to write these files. Returns the suffix of the folder to write in, and the id of its journal."""
    if current(store) is not store:
        store.delete(read_manifest(store.sibling(_REPLACED)).sizes)  # what a move in an object store has left
        _move_in(store)
    state = status(store)
    if state == "complete" and overwrite:
        if store.is_link():
            raise CheckpointError(f"cannot replace {store}: it is a link; give the folder that it points to")
        if foreign := set(store.entries()) - _tops([*read_manifest(store).sizes, *RESERVED]):
            raise CheckpointError(f"cannot replace {store}: it also holds {min(foreign)}, which mpcore did not write")
        remove(store.sibling(_REPLACEMENT))
        remove(store.sibling(_REPLACED))
        return _REPLACEMENT, begin(store.sibling(_REPLACEMENT), names, overwrite=False)[1]
    if state == "complete":
        raise CheckpointError(f"{store} already holds a checkpoint; pass overwrite=True to replace it")
    if state == "unfinished":
        remove(store)
    if taken := set(store.entries()) & _tops([*names, METADATA]):
        raise CheckpointError(f"cannot save to {store}: it holds {min(taken)}, which no checkpoint of mpcore's lists")
    return "", _write_journal(store, names)


def check_shared(store: Store, name: str, token: str, blamed: Store) -> None:
    """Refuse a folder in which this rank does not see the file, starting with `token`, that rank 0 wrote."""
    seen = bytearray(len(token))
    with suppress(DamagedCheckpointError):
        store.read_into(name, 0, memoryview(seen))
    if seen != token.encode():
        raise CheckpointError(
            f"{blamed} is not the folder that rank 0 sees; checkpoints need storage that all ranks share"
        )


def commit(staged: Store, store: Store, manifest: bytes) -> None:
    staged.publish(MANIFEST, manifest)
    staged.delete([JOURNAL])
    if staged.root != store.root:
        store.move(store.sibling(_REPLACED), MANIFEST)
        _move_in(store)


def remove(store: Store) -> None:
    """Delete what mpcore wrote here, in an order that a kill cannot turn into a damaged checkpoint."""
    if status(store) == "complete":
        _write_journal(store, list(read_manifest(store).sizes))
        store.delete([MANIFEST])
        store.sync("")
    if store.size(JOURNAL) is not None:
        names = store.read(JOURNAL, SIZE_LIMIT).decode(errors="replace").split("\n")[1:-1]
        store.delete([METADATA] if METADATA in names else [])  # stock DCP's mark of a complete checkpoint
        store.delete([*filter(is_inside, names), _DRAFT])
        store.delete([JOURNAL])


def set_aside(store: Store) -> Store:
    number = 1
    while (target := store.sibling(".damaged" if number == 1 else f".damaged-{number}")).entries():
        number += 1
    store.move(target, MANIFEST)
    return target


def _move_in(store: Store) -> None:
    store.sibling(_REPLACEMENT).move(store, MANIFEST)
    remove(store.sibling(_REPLACED))


def _write_journal(store: Store, names: Sequence[str]) -> str:
    token = uuid.uuid4().hex
    store.write(JOURNAL, ["\n".join([token, *names, ""]).encode()])
    store.sync("")
    return token


def _tops(names: Sequence[str]) -> set[str]:
    return {name.partition("/")[0] for name in names}
