"""From a device's answers to a bit-exact model. docs/refining.md describes the method."""

from mxemu.refinement.entry import refine
from mxemu.refinement.result import Counterexample, Fit, Round

__all__ = ["Counterexample", "Fit", "Round", "refine"]
