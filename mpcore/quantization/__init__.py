"""FP8 for serving: calibrate a model under any layout, and export it for Hugging Face."""

from mpcore.quantization.command import quantize
from mpcore.quantization.export import export_fp8
from mpcore.quantization.quantizer import CalibrationError, Quantizer
from mpcore.quantization.report import Report
from mpcore.quantization.scheme import Scheme

__all__ = ["CalibrationError", "Quantizer", "Report", "Scheme", "export_fp8", "quantize"]
