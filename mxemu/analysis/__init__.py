"""Where results differ and why: exact errors, `explain` and `identify`."""
