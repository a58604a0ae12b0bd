"""Predicts the memory and the step time of a layout, and finds the best one. It needs no ranks and no GPU."""

from mpcore.planner.advice import advice_after_out_of_memory
from mpcore.planner.auto import check_fits, plan, resolve
from mpcore.planner.devices import Device, describe, gibibytes
from mpcore.planner.search import Plan

__all__ = ["Device", "Plan", "advice_after_out_of_memory", "check_fits", "describe", "gibibytes", "plan", "resolve"]
