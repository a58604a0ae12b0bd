"""What a quantisation found."""

import json
from dataclasses import asdict, dataclass, field

_MOST_EXPERTS_SHOWN, _MOST_IDLE_SHOWN = 16, 64


@dataclass(frozen=True)
class Report:
    calibration_tokens: int
    perplexity_before: float
    perplexity_after: float
    held_out: bool
    """Whether the perplexities are those of `data.valid`, rather than of the calibration samples."""
    expert_tokens: list[list[int]]
    """By layer, then by expert. Empty for a dense model."""
    notes: list[str] = field(default_factory=list)

    @property
    def idle_experts(self) -> list[str]:
        return [
            f"layers.{layer}.mlp.experts.{expert}"
            for layer, counts in enumerate(self.expert_tokens)
            for expert, count in enumerate(counts)
            if not count
        ]

    def to_json(self) -> bytes:
        facts = {name: value for name, value in asdict(self).items() if name != "notes"}
        return json.dumps(facts | {"idle_experts": self.idle_experts}).encode()

    def __str__(self) -> str:
        lines = [*self.notes, f"Calibrated on {self.calibration_tokens:,} tokens."]
        for layer, counts in enumerate(self.expert_tokens):
            few = len(counts) <= _MOST_EXPERTS_SHOWN
            shown = " ".join(map(str, counts)) if few else f"from {min(counts)} to {max(counts)}"
            lines.append(f"Tokens for each expert of layer {layer}: {shown}")
        if idle := self.idle_experts:
            more = len(idle) - _MOST_IDLE_SHOWN
            names = ", ".join(idle[:_MOST_IDLE_SHOWN]) + f" and {more:,} more" * (more > 0)
            lines.append(f"No token reached these, so they take their layer's largest input amax: {names}")
        before, after = self.perplexity_before, self.perplexity_after
        data = "data.valid" if self.held_out else "the calibration samples (data.valid is not set)"
        lines.append(f"Perplexity on {data}: {before:.4f} before, {after:.4f} in FP8 ({after / before - 1:+.2%})")
        return "\n".join(lines)
