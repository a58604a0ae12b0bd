import sys
from typing import Annotated, Literal

import typer

from mpcore.errors import ConfigError
from mpcore.terminal import inert


def generate(
    checkpoint: Annotated[str, typer.Argument(metavar="CKPT", help="A checkpoint, a run, or a Hugging Face model.")],
    prompt: Annotated[str, typer.Option(help="The text to continue.")],
    max_tokens: Annotated[int, typer.Option(min=1, help="The most tokens to add.")] = 100,
    temperature: Annotated[float, typer.Option(min=0, help="0 always takes the likeliest token.")] = 0.8,
    top_p: Annotated[float, typer.Option(min=0, max=1, help="Sample from this much of the probability.")] = 0.95,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1)] = 0,
    tokenizer: Annotated[str | None, typer.Option(help="For a checkpoint that carries none.")] = None,
    dtype: Annotated[Literal["bf16", "fp32"] | None, typer.Option(show_default="the model's own")] = None,
) -> None:
    """Sample text."""
    from mpcore.data import load_tokenizer
    from mpcore.interop import open_model
    from mpcore.training.generation import generate_text

    stored = open_model(checkpoint)
    chosen = load_tokenizer(tokenizer) if tokenizer else stored.tokenizer
    if chosen is None:
        raise ConfigError(f"{checkpoint} carries no tokenizer; name the one that it was trained with in --tokenizer")
    if tokenizer and stored.tokenizer and chosen.fingerprint != stored.tokenizer.fingerprint:
        raise ConfigError(f"{checkpoint} carries another tokenizer, {stored.tokenizer.name}; leave out --tokenizer")
    pieces = generate_text(
        stored, chosen, prompt, max_tokens, dtype=dtype, temperature=temperature, top_p=top_p, seed=seed
    )
    print(prompt, end="", flush=True)
    for piece in pieces:
        print(inert(piece) if sys.stdout.isatty() else piece, end="", flush=True)
    print()
