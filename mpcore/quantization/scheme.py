"""What gets a scale, and how the `compressed-tensors` format says so."""

from typing import Any, Literal

from mpcore.config.section import Section

WEIGHT_AMAX, INPUT_AMAX = ".weight_amax", ".input_amax"


class Scheme(Section):
    weights: Literal["channel", "tensor"] = "channel"
    """A scale for each output channel, or one for each set of matrices that a serving engine fuses."""
    inputs: Literal["dynamic", "static"] = "dynamic"
    """A scale that each token gets as it passes, or a calibrated one for each layer."""

    def notes_on_experts(self) -> list[str]:
        notes = []
        if self.inputs == "static":
            notes.append("transformers does not round experts' inputs, and lists their input_scale as unexpected.")
        if (self.weights == "tensor") != (self.inputs == "static"):
            notes.append(
                "vLLM cannot load these experts: it takes channel weights with dynamic inputs, "
                "or tensor weights with static inputs."
            )
        return notes

    def quantization_config(self) -> dict[str, Any]:
        fp8 = {"type": "float", "num_bits": 8, "symmetric": True}
        dynamic = self.inputs == "dynamic"
        group = {
            "targets": ["Linear"],
            "weights": fp8 | {"strategy": self.weights, "dynamic": False},
            "input_activations": fp8 | {"strategy": "token" if dynamic else "tensor", "dynamic": dynamic},
        }
        return {
            "quant_method": "compressed-tensors",
            "format": "float-quantized",
            "quantization_status": "compressed",
            "config_groups": {"group_0": group},
            "ignore": ["lm_head", r"re:.*\.gate$"],  # the second is a router
        }
