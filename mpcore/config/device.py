"""A rank's hardware as a few numbers, from a data sheet or from the user."""

import re

from mpcore.config.section import Count, Positive, Section
from mpcore.errors import ConfigError


class Device(Section):
    """Bandwidths are in GB/s, in one direction."""

    name: str = "GPU"
    memory: Positive
    """GiB."""
    tflops: Positive
    """Dense bf16."""
    fp8: bool = True
    memory_bandwidth: Positive = 1000
    link: Positive = 25
    """To the other devices of its host."""
    network: Positive = 25
    """Its share of the host's network."""
    host_link: Positive = 25
    per_host: Count = 8
    host_memory: Positive = 128
    """Its share of the host's, in GiB."""

    @property
    def is_gpu(self) -> bool:
        return self.name != "CPU"


# Nominal speeds, since a timing would give each rank and each restart another layout.
OTHER_GPU = Device(memory=1, tflops=150)
CPU = Device(name="CPU", memory=1, tflops=0.1, memory_bandwidth=10, link=1, network=1, host_link=10)

_A100 = Device(name="A100", memory=79, tflops=312, fp8=False, memory_bandwidth=2039, link=300)
_H100 = Device(name="H100", memory=78, tflops=989, memory_bandwidth=3350, link=450, network=50, host_link=50)
_H200 = _H100.model_copy(update={"name": "H200", "memory": 139, "memory_bandwidth": 4800})
_B200 = _H100.model_copy(update={"name": "B200", "memory": 178, "tflops": 2250, "memory_bandwidth": 7700, "link": 900})
_NAMED = {device.name.lower(): device for device in (_A100, _H100, _H200, _B200)}

# By the name that CUDA gives; the first that matches counts.
_DATA_SHEETS = {
    "H100 PCIe": _H100.model_copy(update={"tflops": 756, "memory_bandwidth": 2000, "link": 50}),
    "H100 NVL": _H100.model_copy(update={"tflops": 835, "memory_bandwidth": 3900, "link": 50}),
    "H200 NVL": _H200.model_copy(update={"tflops": 835, "link": 50}),
    "GB200": _B200.model_copy(update={"tflops": 2500}),
    "A100.*PCI[eE]": _A100.model_copy(update={"link": 25}),
    **{device.name: device for device in _NAMED.values()},
}


def data_sheet(cuda_name: str) -> Device | None:
    return next((device for name, device in _DATA_SHEETS.items() if re.search(rf"{name}\b", cuda_name)), None)


def parse_device(text: str, cpu: Device = CPU) -> Device:
    """Reads text like `h100`, `a100,memory=39` or `memory=45,tflops=362`."""
    name, *settings = text.replace(" ", "").lower().split(",")
    if "=" in name:
        base, settings = {}, [name, *settings]
    elif name in (*_NAMED, "cpu"):
        base = _NAMED.get(name, cpu).model_dump()
    else:
        raise ConfigError(
            f"{name!r} is not a known device: choose from {', '.join(_NAMED)} and cpu, or describe it, as in "
            "memory=45,tflops=362 (GiB and dense bf16 TFLOP/s)"
        )
    try:
        return Device.parse(base | dict(setting.partition("=")[::2] for setting in settings))
    except ConfigError as error:
        raise ConfigError("\n".join(f"the device's {line}" for line in str(error).splitlines())) from None
