"""Experiments that show what the differences between GPUs do to real algorithms.

Each study's module starts with the experiment itself, as plain functions on mxemu's public calls.
A `Study` below them lists the points to measure, and says how to plot and sum up the results.
"""
