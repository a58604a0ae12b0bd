"""Time `mpcore preprocess` beside the tokenizer's own batch speed, and the loader, at two sizes.

python benchmarks/data.py preprocess --tokenizer HuggingFaceTB/SmolLM2-135M
python benchmarks/data.py loader
"""

import itertools
import json
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import tokenizers
import typer

from mpcore.data import Blend, Loader, load_tokenizer
from mpcore.data.indexed import token_type, write_index

app = typer.Typer()
DOCUMENT_CHARACTERS = 4000
SEQ_LENGTH, GLOBAL_BATCH, BATCHES, VOCAB_SIZE = 8192, 128, 50, 50_000


def documents(megabytes: int) -> list[str]:
    """Pieces of the standard library's source, repeated only if there is too little of it."""
    paths = sorted(Path(sysconfig.get_path("stdlib")).rglob("*.py"))
    texts = (path.read_text("utf-8", "replace") for path in itertools.cycle(paths) if "site-packages" not in path.parts)
    pieces = (text[at : at + DOCUMENT_CHARACTERS] for text in texts for at in range(0, len(text), DOCUMENT_CHARACTERS))
    chosen, size = [], 0
    while size < megabytes * 10**6:
        chosen.append(next(pieces))
        size += len(chosen[-1])
    return chosen


def time_tokenizer(folder: Path, texts: list[str]) -> tuple[float, int]:
    """Seconds and tokens of the library's fastest batch call, on all cores, with the texts in memory."""
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    start, tokens = time.perf_counter(), 0
    for at in range(0, len(texts), 1000):
        tokens += sum(map(len, backend.encode_batch_fast(texts[at : at + 1000], add_special_tokens=False)))
    return time.perf_counter() - start, tokens


def time_command(*arguments: object) -> tuple[float, int]:
    """Seconds from launch to exit, and the peak of the resident bytes of the command and its workers together."""
    start, peak = time.perf_counter(), 0
    process = psutil.Popen([sys.executable, "-m", "mpcore", *map(str, arguments)], stdout=subprocess.DEVNULL)
    while process.poll() is None:
        try:
            peak = max(peak, sum(member.memory_info().rss for member in [process, *process.children()]))
            process.wait(0.5)
        except (psutil.NoSuchProcess, psutil.TimeoutExpired):
            continue
    if process.returncode:
        raise SystemExit("mpcore preprocess failed")
    return time.perf_counter() - start, peak


@app.command()
def preprocess(tokenizer: str = "HuggingFaceTB/SmolLM2-135M", megabytes: int = 10, repeats: int = 3) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder, corpus = Path(scratch), Path(scratch, "corpus.jsonl")
        for name, content in load_tokenizer(tokenizer).files().items():
            (folder / name).write_bytes(content)
        for size in (megabytes, 10 * megabytes):
            texts = documents(size)
            corpus.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
            arguments = ("preprocess", corpus, "--output", folder / "out", "--tokenizer", folder)
            runs = [(time_tokenizer(folder, texts), time_command(*arguments)) for _ in range(repeats)]
            (alone, tokens), (whole, peak) = map(min, zip(*runs, strict=True))
            print(
                f"{size} MB, {tokens:,} tokens: tokenizer {alone:.2f} s, preprocess {whole:.2f} s "
                f"({alone / whole:.0%} of its speed), {peak / 2**20:.0f} MiB"
            )


def write_random_source(prefix: Path, tokens: int, seed: int) -> str:
    dtype = token_type(VOCAB_SIZE)
    np.random.default_rng(seed).integers(VOCAB_SIZE, size=tokens, dtype=dtype).tofile(f"{prefix}.bin")
    lengths = np.full(tokens // 1000, 1000, np.int32)
    with Path(f"{prefix}.idx").open("wb") as index:
        write_index(index, dtype, lengths, np.ones(len(lengths), bool))
    return str(prefix)


@app.command()
def loader(million_tokens: int = 50) -> None:
    for sources, millions in (
        (1, million_tokens),
        (1, 10 * million_tokens),
        (100, million_tokens),
        (1000, 10 * million_tokens),
    ):
        with tempfile.TemporaryDirectory() as scratch:
            each = millions * 10**6 // sources
            spec = {write_random_source(Path(scratch, str(n)), each, n): 1.0 + n % 7 for n in range(sources)}
            start = time.perf_counter()
            blend = Blend(spec, seq_length=SEQ_LENGTH, seed=0, tokenizer=None, vocab_size=VOCAB_SIZE)
            batches = Loader(blend, GLOBAL_BATCH, dp_rank=0, dp_size=1, limit=(BATCHES + 1) * GLOBAL_BATCH)
            next(batches)
            first = time.perf_counter()
            tokens = sum(batch.tokens.size for batch in batches)
            print(
                f"{sources} source(s), {millions}M tokens: first batch after {(first - start) * 1000:.0f} ms, "
                f"then {tokens / (time.perf_counter() - first) / 1e6:.0f}M tokens/s"
            )


if __name__ == "__main__":
    app()
