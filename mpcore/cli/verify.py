from typing import Annotated

import typer

from mpcore.cli.inspect import Checkpoint, open_any
from mpcore.errors import CheckpointError
from mpcore.terminal import inert


def verify(
    checkpoint: Checkpoint,
    against: Annotated[
        str | None, typer.Option(metavar="OTHER", help="Compare with this checkpoint, tensor by tensor, bit for bit.")
    ] = None,
) -> None:
    """Check every checksum of a checkpoint, or its equality with another."""
    from mpcore import dist_checkpointing as dc
    from mpcore.dist_checkpointing.source import StoredSource

    path, _, source = open_any(checkpoint)
    count = f"{len(source.tensors):,} tensors"
    if against is not None:
        other_path, _, other = open_any(against)
        problems = list(dc.differences(source, other))
        success, failure = f"{path} and {other_path} are equal: {count}.", f"{path} and {other_path} differ"
        first, second = (any(key.startswith("optimizer.") for key in side.tensors) for side in (source, other))
        if first != second:
            rest = [line for line in problems if not line.startswith("optimizer.")]
            problems = [*rest, f"Only one of them has optimizer state{'' if rest else '; all else is equal'}."]
    elif isinstance(source, StoredSource):
        problems = source.verify()
        success, failure = f"{path} is intact: {count}, and every checksum matches.", f"{path} is damaged"
    else:
        problems = list(dc.differences(source, source))  # reads all of it
        success, failure = (
            f"{path} is readable: {count}. Its format has no manifest of checksums.",
            f"{path} is changing",
        )
    for problem in problems:
        print(inert(problem))
    if problems:
        raise CheckpointError(f"{failure}: see the {len(problems):,} line(s) above")
    print(inert(success))
