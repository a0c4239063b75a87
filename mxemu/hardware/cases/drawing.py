"""Random words of one format, and small changes to them: the parts that hard cases are made of."""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator

from mxemu.model.formats import Array, Format


def mixture(random: Generator, choices: Sequence[tuple[float, Array | int]], shape: tuple[int, ...]) -> Array:
    """Each element from one of several arrays, which are given with their probabilities."""
    shares, arrays = zip(*choices, strict=True)
    chosen: Array = np.choose(random.choice(len(choices), shape, p=shares), arrays)
    return chosen


def words_in(fmt: Format, random: Generator, exponents: Array) -> Array:
    """Values of either sign in these binades, with fractions that favour ties and carries."""
    shape, one = exponents.shape, 1 << fmt.fraction_bits
    bit = np.left_shift(1, random.integers(fmt.fraction_bits, size=shape))
    noise = random.integers(one, size=shape)
    fractions: list[tuple[float, Array | int]] = [
        (0.3, 0),
        (0.1, one - 1),  # all ones
        (0.15, bit),
        (0.1, one - bit),  # ones down to some bit
        (0.1, noise & -bit),  # noise down to some bit
        (0.25, noise),
    ]
    significand = one + mixture(random, fractions, shape)
    exponents = np.minimum(exponents, fmt.emax)
    # A subnormal's significand moves right. A normal's leading 1 adds the 1 that its exponent field lacks.
    significand >>= np.clip(fmt.emin - exponents, 0, fmt.fraction_bits)
    magnitude = (np.maximum(exponents - fmt.emin, 0) << fmt.fraction_bits) + significand
    return _packed(fmt, random.random(shape) < 0.5, magnitude)


def finite_words(fmt: Format, random: Generator, shape: tuple[int, ...]) -> Array:
    """Each finite word as often as any other."""
    return _packed(fmt, random.random(shape) < 0.5, random.integers(fmt.largest_magnitude + 1, size=shape))


def special_words(fmt: Format, random: Generator, shape: tuple[int, ...]) -> Array:
    """Infinities, and NaNs with any payload; the largest value where a format has neither."""
    if fmt.inf_word is None:
        words = np.full(shape, fmt.nan_word or fmt.largest_magnitude, fmt.word_dtype)
    else:
        payloads = random.integers(1 << fmt.fraction_bits, size=shape)
        payloads[random.random(shape) < 0.5] = 0
        words = (fmt.inf_word | (payloads << fmt.padding_bits)).astype(fmt.word_dtype)
    return np.where(random.random(shape) < 0.5, words | fmt.sign_mask, words)


def sprinkled(words: Array, fmt: Format, random: Generator, share: float) -> Array:
    """Some words replaced by zeros, subnormals, the largest value, Inf and NaN."""
    smallest_normal = 1 << fmt.fraction_bits
    magnitudes = [0, 0, 1, smallest_normal - 1, smallest_normal // 2, fmt.largest_magnitude]
    edges = [magnitude << fmt.padding_bits for magnitude in magnitudes]
    edges += [word for word in (fmt.inf_word, fmt.nan_word) if word is not None]
    positive = np.array(edges, fmt.word_dtype)
    replacements = random.choice(np.concatenate([positive, negated(positive, fmt)]), words.shape)
    return np.where(random.random(words.shape) < share, replacements, words)


def nudged(words: Array, fmt: Format, random: Generator) -> Array:
    """Some words with the other sign, one fraction bit flipped, or a few binades away."""
    bit = np.left_shift(1, random.integers(fmt.fraction_bits, size=words.shape))
    shifts = random.choice((-3, -2, -1, -1, 1, 1, 2, 3), words.shape)
    changes = [
        (0.1, negated(words, fmt)),
        (0.1, with_magnitude(words, fmt, magnitudes_of(words, fmt) ^ bit)),
        (0.2, scaled(words, fmt, shifts)),
        (0.6, words),
    ]
    return mixture(random, changes, words.shape)


def scaled(words: Array, fmt: Format, shifts: Array) -> Array:
    """Nonzero finite words with `shifts` added to their exponent fields, where that stays in range."""
    before = magnitudes_of(words, fmt)
    after = before + (shifts << fmt.fraction_bits)
    in_range = (np.minimum(before, after) > 0) & (np.maximum(before, after) <= fmt.largest_magnitude)
    return np.where(in_range, with_magnitude(words, fmt, after), words)


def negated(words: Array, fmt: Format) -> Array:
    """A zero stays as it is in the formats that use the word of -0 for NaN."""
    flipped = words ^ fmt.sign_mask
    return np.where(fmt.is_nan(flipped), words, flipped)


def without_fraction(words: Array, fmt: Format) -> Array:
    """Normal values as powers of two. Subnormals would become zeros, so they stay."""
    low_bits = fmt.fraction_bits + fmt.padding_bits
    is_normal = (fmt.magnitude(words) >> fmt.fraction_bits) > 0
    return np.where(is_normal, (words >> low_bits) << low_bits, words)


def with_full_fraction(words: Array, fmt: Format) -> Array:
    return with_magnitude(words, fmt, magnitudes_of(words, fmt) | ((1 << fmt.fraction_bits) - 1))


def magnitudes_of(words: Array, fmt: Format) -> Array:
    magnitudes: Array = fmt.magnitude(words).astype(np.int64)
    return magnitudes


def with_magnitude(words: Array, fmt: Format, magnitudes: Array) -> Array:
    """Finite words with these words' signs."""
    return _packed(fmt, (words & fmt.sign_mask) != 0, magnitudes)


def values_of(words: Array, fmt: Format) -> Array:
    with np.errstate(invalid="ignore"):
        return words.view(fmt.dtype).astype(np.float64)


def nearest_words(values: Array, fmt: Format) -> Array:
    finite: Array = np.clip(np.nan_to_num(values), -fmt.largest, fmt.largest)
    return finite.astype(fmt.dtype).view(fmt.word_dtype)


def opposite_words(values: Array, fmt: Format, ulps: Array | int) -> Array:
    """The words that cancel these values, moved so many last places away from zero."""
    words = nearest_words(-values, fmt)
    return with_magnitude(words, fmt, magnitudes_of(words, fmt) + ulps)


def _packed(fmt: Format, negative: Array, magnitudes: Array) -> Array:
    words = np.clip(magnitudes, 0, fmt.largest_magnitude).astype(fmt.word_dtype) << fmt.padding_bits
    return np.where(negative, negated(words, fmt), words)
