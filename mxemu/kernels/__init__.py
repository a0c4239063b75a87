"""Compiled arithmetic: a general kernel in integers, SIMD kernels, and the engine that runs them."""
