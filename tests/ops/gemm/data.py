import numpy as np

import mxemu


def operands(fmt, m, k, n, seed=0, spread=3):
    """Matrices in a format's dtype, with exponents spread so that the order of the additions shows."""
    random = np.random.default_rng(seed)

    def matrix(*shape):
        values = random.standard_normal(shape) * np.exp2(random.integers(-spread, spread + 1, shape))
        return mxemu.cast(values, "fp32" if str(fmt) == "tf32" else fmt, saturate=True)

    return matrix(m, k), matrix(k, n)


def factors(*shape, seed=1):
    return np.random.default_rng([seed, *shape]).uniform(0.1, 3, shape).astype(np.float32)
