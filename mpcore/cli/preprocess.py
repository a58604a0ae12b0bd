import signal
from typing import Annotated

import typer

from mpcore.terminal import inert


def preprocess(
    inputs: Annotated[
        list[str],
        typer.Argument(help="JSONL, text or Parquet files, compressed or not; folders; or globs."),
    ],
    output: Annotated[str, typer.Option(metavar="PREFIX", help="Write PREFIX.bin and PREFIX.idx.")],
    tokenizer: Annotated[str, typer.Option(help="bytes, a Hugging Face id, a folder or a tokenizer.json.")],
    text_key: Annotated[str, typer.Option(help="The JSON key or Parquet column that holds the text.")] = "text",
    workers: Annotated[int | None, typer.Option(min=1, help="Processes.", show_default="one for each core")] = None,
) -> None:
    """Tokenise a corpus into .bin and .idx files for training."""
    from rich import progress
    from rich.console import Console

    from mpcore.data import load_tokenizer
    from mpcore.data.corpus import find_files
    from mpcore.data.preprocess import write_token_files
    from mpcore.data.workers import usable_cores

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up as after Ctrl-C
    files, passed_over = find_files(inputs)
    if passed_over:
        print(inert(f"Passing over {len(passed_over):,} file(s) that are not corpus text, such as {passed_over[0]}."))
    loaded = load_tokenizer(tokenizer)
    console = Console(stderr=True)
    with progress.Progress(
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TransferSpeedColumn(),
        progress.TextColumn("{task.fields[tokens]:,} tokens"),
        progress.TimeRemainingColumn(),
        console=console,
        refresh_per_second=4,
        transient=True,
        disable=not console.is_terminal,
    ) as bar:
        task = bar.add_task("", total=sum(file.stat().st_size for file in files), tokens=0)
        summary = write_token_files(
            files,
            output,
            loaded,
            text_key=text_key,
            workers=workers or usable_cores(),
            on_progress=lambda read, tokens: bar.update(task, completed=read, tokens=tokens),
        )
    skipped = f", skipping {summary.empty_documents:,} empty" if summary.empty_documents else ""
    print(f"Read {summary.documents:,} document(s) from {len(files):,} file(s){skipped}.")
    prefix = inert(summary.prefix)
    print(f"Wrote {summary.tokens:,} tokens to {prefix}.bin. Train on them with data.train={prefix}")
