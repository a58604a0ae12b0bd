"""Models in other formats and layouts: open any of them as a source of boxes, or convert it."""

from mpcore.interop.architecture import ArchitectureUnknown
from mpcore.interop.conversion import convert
from mpcore.interop.opening import open_model
from mpcore.interop.stored import StoredModel

__all__ = ["ArchitectureUnknown", "StoredModel", "convert", "open_model"]
