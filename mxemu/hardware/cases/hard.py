"""Hard cases: a few terms that cancel, tie or lie a width apart, so that one cut or rounding decides.

A *term* is a product or c. Unlike the suites, these cases may change from one release to the next.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from mxemu.hardware.cases import drawing
from mxemu.hardware.cases.dot_products import Cases, Signature
from mxemu.hardware.cases.drawing import mixture, negated, sprinkled, values_of, words_in
from mxemu.hardware.cases.suites import scale_count
from mxemu.model.formats import FP16, Array, Format

Model = Callable[[Cases], Array]
"""Gives the words of some cases' results."""

# Beyond every width and every `drop` that a datapath can have.
_FARTHEST_GAP = 132
# Products of one group are neighbours, or take turns with those of up to three other groups.
_TWIN_DISTANCES = (-4, -3, -2, -1, 1, 2, 3, 4)
# Of the sums of two random fp6 products, few are so small that c's last place is subnormal.
_CANDIDATES_PER_REMAINDER = 32


class Aim(NamedTuple):
    """What is suspected of a device. Cases gather there, but are drawn everywhere else too."""

    widths: Sequence[int] = ()
    """The numbers of bits at which it cuts or rounds."""
    levels: Sequence[int] = ()
    """The exponents at which a range ends, or an alignment has its floor."""
    step: int | None = None


class _Relations(NamedTuple):
    """How each term of each case stands to an earlier one, its parent. All are [cases, terms]."""

    parents: Array
    cancels: Array
    """Whether it is its parent, negated. That leaves an exponent behind, and lets smaller terms show."""
    ties: Array
    """Whether it is half of its parent's last bit, so that a far smaller term decides the rounding."""
    depths: Array
    """How many binades it lies below the first term."""


def term_cases(
    signature: Signature,
    random: Generator,
    count: int,
    terms: int,
    *,
    edges: bool = False,
    aim: Aim = Aim(),  # noqa: B008
) -> Cases:
    """Up to `terms` terms, of which c is often one. Each cancels an earlier term, or lies a gap below it.

    With `edges` they lie where some range ends, among zeros of both signs and a few specials. Otherwise
    all are normal and far from any limit.
    """
    a_format, b_format, k, c_format, d_format, scaling = signature
    terms = min(terms, k + 1)
    rows = np.arange(count)
    relations = _relations(random, (count, terms), aim.widths, d_format.fraction_bits, edges)
    if edges:
        largest = _exponents_at_edges(signature, random, relations.depths, aim.levels)
    else:
        largest = _ordinary_exponents(signature, random, relations.depths)
    exponents = largest[:, None] - relations.depths

    # One term is c's. Where its number is `terms`, c is zero, which needs a k for every term.
    addend = random.integers(terms + (terms <= k), size=count)
    is_product = np.arange(terms) != addend[:, None]
    # c needs no k, so the terms after it move up one place.
    turns = np.arange(terms) - (np.arange(terms) > addend[:, None])
    places = np.take_along_axis(_places(random, count, k, terms, aim.step), turns, axis=1)
    scales, scale_exponents = _scales(signature, random, exponents, places, relations)
    a, b = _related_factors(signature, random, exponents - scale_exponents, relations, edges)

    own = np.minimum(addend, terms - 1)
    with np.errstate(all="ignore"):
        values = values_of(a, a_format) * values_of(b, b_format)
        if scaling:
            both = values_of(scales[0], scaling.format) * values_of(scales[1], scaling.format)
            values *= both[rows[:, None], places // scaling.block]
        sums = (values * is_product).sum(axis=1)
    ulps = random.choice((-1, 0, 0, 0, 1), count) if edges else 0
    opposite = drawing.opposite_words(sums, c_format, ulps)
    as_drawn = drawing.nearest_words(values[rows, own], c_format)
    # c has more fraction bits than most products, and may use them all, unless it is to be a tie.
    c_exponents = exponents[rows, own] if edges else exponents[rows, own].clip(c_format.emin)
    finer = np.where(relations.ties[rows, own], as_drawn, words_in(c_format, random, c_exponents))
    c = mixture(random, [(0.12, opposite), (0.43, as_drawn), (0.45, finer)], (count,))
    c[addend == terms] = 0

    cases = Cases(np.zeros((count, k), a.dtype), np.zeros((count, k), b.dtype), c, *scales)
    if edges:
        # A sum is -0 only if all its terms are, so some cases have every unused product negative.
        negative = random.random((count, k)) < random.choice((0, 0, 0, 0.5, 0.9, 1), (count, 1))
        cases.a[negative] = negated(cases.a[negative], a_format)
        c[:] = np.where(negative[:, 0] & (c == 0), negated(c, c_format), c)
        a, b = sprinkled(a, a_format, random, 0.03), sprinkled(b, b_format, random, 0.03)
        c[:] = sprinkled(c, c_format, random, 0.06)
    where = np.nonzero(is_product)[0], places[is_product]
    cases.a[where], cases.b[where] = a[is_product], b[is_product]
    return cases


def piled_cases(signature: Signature, random: Generator, count: int, aim: Aim = Aim()) -> Cases:  # noqa: B008
    """Runs of equal products of one sign, whose sum carries, alone or beside a few other terms."""
    k, half = signature.k, count // 2
    cases = Cases.joined(
        [
            term_cases(signature, random, half, 3, aim=aim),
            term_cases(signature, random, count - half, 3, edges=True, aim=aim),
        ]
    )
    # The run repeats one of the case's own products, so that it lies at a telling distance from the rest.
    chosen = np.arange(count), _some_product(signature, random, cases)
    a, b = cases.a[chosen][:, None], cases.b[chosen][:, None]
    full = random.random((count, 1)) < 0.5
    a = np.where(full, drawing.with_full_fraction(a, signature.a_format), a)
    b = np.where(full, drawing.with_full_fraction(b, signature.b_format), b)
    # Ends are drawn beyond 0 and k, so that a run often reaches them.
    first, last = np.sort(random.integers(-k // 2, k + k // 2 + 1, (2, count, 1)), axis=0)
    in_run = (first <= np.arange(k)) & (np.arange(k) <= last)
    cases.a[random.random(count) < 0.3] = 0
    return cases._replace(a=np.where(in_run, a, cases.a), b=np.where(in_run, b, cases.b))


def nan_cases(signature: Signature, random: Generator, count: int, step: int) -> Cases:
    """Several NaNs, infinities and zeros at once in the last step, to show which of them decides."""
    cases = term_cases(signature, random, count, 4)
    start = (signature.k - 1) // step * step
    shape = count, signature.k - start
    specials_per_operand = random.choice((0.5, 1, 2), (count, 1))
    for words, fmt in ((cases.a, signature.a_format), (cases.b, signature.b_format)):
        ordinary = words_in(fmt, random, np.zeros(shape, np.int64))
        # A zero makes an invalid product of an infinity.
        ordinary[random.random(shape) < 0.2] = 0
        is_special = random.random(shape) < specials_per_operand / shape[1]
        words[:, start:] = np.where(is_special, drawing.special_words(fmt, random, shape), ordinary)
    specials = drawing.special_words(signature.c_format, random, (count,))
    cases.c[:] = np.where(random.random(count) < 0.4, specials, cases.c)
    for scales in (cases.scale_a, cases.scale_b):
        if signature.scaling and scales is not None:
            scales[random.random(count) < 0.1, -1] = signature.scaling.format.nan_word
    return cases


def mutated(signature: Signature, random: Generator, parents: Cases, count: int) -> Cases:
    """Small changes of cases. One that rules out a width is a step from one that rules out the next."""
    cases = parents.select(random.integers(parents.size, size=count))
    rows = np.arange(count)
    for _ in range(2):
        place = _some_product(signature, random, cases)
        for words, fmt in ((cases.a, signature.a_format), (cases.b, signature.b_format)):
            words[rows, place] = drawing.nudged(words[rows, place], fmt, random)
        cases.c[:] = drawing.nudged(cases.c, signature.c_format, random)
    new_place = np.where(random.random(count) < 0.3, random.integers(signature.k, size=count), place)
    for words in (cases.a, cases.b):
        words[rows, place], words[rows, new_place] = words[rows, new_place], words[rows, place]
    shifts = np.where(random.random(count) < 0.3, random.integers(-4, 5, count), 0)
    return cases._replace(
        a=drawing.scaled(cases.a, signature.a_format, shifts[:, None]),
        c=drawing.scaled(cases.c, signature.c_format, shifts),
    )


def mirrored(signature: Signature, parents: Cases) -> Cases:
    """Each parent with every term negated. A cut that rounds up or down may show on one sign only."""
    return parents._replace(
        a=negated(parents.a, signature.a_format), c=negated(parents.c, signature.c_format)
    )


def twinned(signature: Signature, parents: Cases) -> Cases:
    """Each parent with its smallest product, t, as two products: there, and at each k nearby in turn.

    The parents are cases that show a cut, by whether it loses t. Two things about such a cut show only where
    two tiny products meet. With t and t, a group that adds them up before the cut keeps what the cut would
    lose. And 2t and -t can cancel if the cut rounds, but not if it truncates one bit lower.
    """
    a_format = signature.a_format
    with np.errstate(invalid="ignore", over="ignore"):
        sizes = abs(values_of(parents.a, a_format) * values_of(parents.b, signature.b_format))
    rows, smallest = np.arange(parents.size), np.where(sizes > 0, sizes, np.inf).argmin(axis=1)
    once = parents.a[rows, smallest]
    twice = drawing.scaled(once, a_format, np.ones(parents.size, np.int64))
    parts = []
    for first, second in ((once, once), (twice, negated(once, a_format))):
        a = parents.a.copy()
        a[rows, smallest] = first
        for distance in _TWIN_DISTANCES:
            twin = (smallest + distance) % signature.k
            parts.append(_with_twin(parents._replace(a=a), smallest, twin, second))
    return Cases.joined(parts)


def boundary_cases(signature: Signature, random: Generator, parents: Cases, model: Model) -> Cases:
    """Pairs of cases that differ in one operand's last bit, and between which the result changes.

    A fine cut that a coarser one follows seldom shows, because the coarser one hides it. It does show where
    every later cut and rounding is about to tip, and that is where the result changes. A model that lacks
    the fine cut finds that place too, and the device then tips a little to one side of it.

    In half of the parents c varies, and in the others a product's a. Its last bit may be too coarse to come
    that close, so a second product, at a k nearby, then grows from zero until it closes the gap.
    """
    half = parents.size // 2
    by_a, by_c = parents.select(slice(half)), parents.select(slice(half, None))
    rows, place = np.arange(half), _some_product(signature, random, by_a)

    def with_a(cases: Cases, ks: Array, magnitudes: Array) -> Cases:
        a = cases.a.copy()
        a[rows, ks] = drawing.with_magnitude(a[rows, ks], signature.a_format, magnitudes)
        return cases._replace(a=a)

    def with_c(magnitudes: Array) -> Cases:
        return by_c._replace(c=drawing.with_magnitude(by_c.c, signature.c_format, magnitudes))

    def starts(words: Array, fmt: Format) -> Array:
        # From zero, the boundary is where the term first counts, and its last bit is then finest.
        return np.where(random.random(len(words)) < 0.6, 0, drawing.magnitudes_of(words, fmt))

    a_format, c_format = signature.a_format, signature.c_format
    around_a = _bisected(partial(with_a, by_a, place), starts(by_a.a[rows, place], a_format), a_format, model)
    around_c = _bisected(with_c, starts(by_c.c, c_format), c_format, model)

    twin = (place + random.choice(_TWIN_DISTANCES, half)) % signature.k
    below = _with_twin(around_a[0], place, twin, by_a.a[rows, place])
    closer = _bisected(partial(with_a, below, twin), np.zeros(half, np.int64), a_format, model)
    return Cases.joined([*around_a, *around_c, *closer])


def remainder_cases(signature: Signature, random: Generator, count: int, model: Model) -> Cases:
    """Cases in which c misses cancelling a small sum of products by one last place.

    Narrow operands cannot make a tiny product, and a device may flush a tiny c. Such a remainder is then
    the only way to a result that underflows.
    """
    # Term cases supply the scales. Their terms give way to two random products, at the last k so that no
    # later step changes the result.
    candidates = term_cases(signature, random, count * _CANDIDATES_PER_REMAINDER, 1)
    candidates.a[:], candidates.c[:] = 0, 0
    for words, fmt in ((candidates.a, signature.a_format), (candidates.b, signature.b_format)):
        words[:, -2:] = drawing.finite_words(fmt, random, words[:, -2:].shape)

    # The model adds them up, since it knows which operands are flushed. Zeros and NaNs are chosen last.
    sums = values_of(model(candidates), signature.d_format)
    sizes = np.where(abs(sums) > 0, abs(sums), np.inf)
    smallest = sizes.argsort(kind="stable")[:count]

    c = drawing.opposite_words(sums[smallest], signature.c_format, ulps=random.choice((-1, 1), count))
    return candidates.select(smallest)._replace(c=c)


def _bisected(vary: Callable[[Array], Cases], low: Array, fmt: Format, model: Model) -> tuple[Cases, Cases]:
    """The cases on both sides of a change of the result, as an operand's magnitude grows from `low`."""
    high = np.full(len(low), fmt.largest_magnitude)
    before = model(vary(low))
    # Magnitudes are ordered as their values are.
    for _ in range(fmt.magnitude_bits):
        middle = low + (high - low) // 2
        unchanged = model(vary(middle)) == before
        low, high = np.where(unchanged, middle, low), np.where(unchanged, high, middle)
    return vary(low), vary(high)


def _with_twin(cases: Cases, place: Array, twin: Array, a_words: Array) -> Cases:
    """Each case with another product at the k `twin`: of the given a, and of the b at `place`."""
    rows, a, b = np.arange(cases.size), cases.a.copy(), cases.b.copy()
    a[rows, twin], b[rows, twin] = a_words, b[rows, place]
    return cases._replace(a=a, b=b)


def _some_product(signature: Signature, random: Generator, cases: Cases) -> Array:
    """A random k of each case, at which a is nonzero if it is anywhere."""
    is_nonzero = signature.a_format.magnitude(cases.a) > 0
    places: Array = (is_nonzero + random.random(cases.a.shape)).argmax(axis=1)
    return places


def _relations(
    random: Generator, shape: tuple[int, int], widths: Sequence[int], result_bits: int, edges: bool
) -> _Relations:
    count, terms = shape
    number, widths = np.arange(terms), [*widths, result_bits]
    parents = np.where(random.random(shape) < 0.6, random.integers(np.maximum(number, 1), size=shape), 0)
    # A tie is the second term, and needs a third to break it.
    ties = (random.random(shape) < 0.3) & (number == 1) & (terms > 2)
    cancels = (random.random(shape) < 0.3) & (number > 0) & ~ties

    choices = [
        (0.2, random.integers(3, size=shape)),
        (0.2, random.integers(14, size=shape)),
        (0.3, random.integers(8, 36, shape)),
        (0.2, random.choice(widths, shape) + random.integers(-1, 3, shape)),
        (0.1, random.integers(24, _FARTHEST_GAP if edges else 64, shape)),
    ]
    gaps = np.where(cancels, 0, mixture(random, choices, shape))
    last_bits = np.where(random.random(shape) < 0.7, result_bits, random.choice(widths, shape))
    # Where the sum falls into the binade below its first term, half a last bit lies one further down.
    gaps = np.where(ties, last_bits + 1 + (random.random(shape) < 0.2), gaps)

    depths = np.zeros(shape, np.int64)
    for term in range(1, terms):
        depths[:, term] = depths[np.arange(count), parents[:, term]] + gaps[:, term]
    return _Relations(parents, cancels, ties, depths)


def _product_range(signature: Signature) -> tuple[int, int]:
    """The exponents of products of normal operands and scales."""
    a, b, *_, scaling = signature
    low, high = (2 * scaling.format.emin, 2 * scaling.format.emax) if scaling else (0, 0)
    return a.emin + b.emin + low, a.emax + b.emax + high


def _some_depth(random: Generator, depths: Array) -> Array:
    count, terms = depths.shape
    chosen: Array = depths[np.arange(count), random.integers(terms, size=count)]
    return chosen


def _ordinary_exponents(signature: Signature, random: Generator, depths: Array) -> Array:
    """The exponent of each case's largest term, such that all its terms are far from any limit."""
    count, d_format, deepest = len(depths), signature.d_format, depths.max(axis=1)
    low, high = _product_range(signature)
    # Inner sums may be rounded in fp16, so the terms stay within its range where they can.
    wanted = np.maximum(random.integers(-4, 10, count), np.minimum(deepest + FP16.emin, FP16.emax - 3))
    wanted = np.maximum(wanted, deepest + max(low, d_format.emin))
    # c can lie far above the products, as long as a smaller term is within their reach.
    reach = np.where(random.random(count) < 0.7, np.maximum(high, _some_depth(random, depths) + low), high)
    exponents: Array = np.minimum(np.minimum(wanted, reach), d_format.emax - 3)
    return exponents


def _exponents_at_edges(
    signature: Signature, random: Generator, depths: Array, levels: Sequence[int]
) -> Array:
    """The exponent of each case's largest term, such that one of its terms lies where some range ends."""
    count, d_format = len(depths), signature.d_format
    low, high = _product_range(signature)
    some_depth = _some_depth(random, depths)
    any_term = np.where(random.random(count) < 0.5, some_depth, 0)
    fp16_ends = (FP16.emin - FP16.fraction_bits, FP16.emin, FP16.emax)
    choices = [
        (0.2, d_format.emin + random.integers(-3, 3, count) + any_term),
        # A floor and a width together decide how far below d's range a product still counts.
        (0.2, d_format.emin + random.integers(-d_format.fraction_bits - 56, 4, count)),
        (0.2, d_format.emax + random.integers(-2, 3, count)),
        (0.1, random.choice(fp16_ends, count) + random.integers(-3, 3, count)),
        (0.2, random.integers(low - 20, high + 1, count)),
        (0.1, signature.a_format.emin + random.integers(-12, 6, count) + some_depth),
    ]
    exponents = mixture(random, choices, (count,))
    if levels:
        aimed = random.choice(levels, count) + random.integers(-3, 3, count) + any_term
        exponents = np.where(random.random(count) < 0.4, aimed, exponents)
    return exponents


def _places(random: Generator, count: int, k: int, terms: int, step: int | None) -> Array:
    """Distinct k within a window, as far as it has room. It is often the last, which nothing follows."""
    sizes = np.minimum(2 << random.integers(k.bit_length() + 1, size=(count, 1)), k)
    if step:
        sizes = np.where(random.random((count, 1)) < 0.6, step, sizes)
    windows = -(-k // sizes)
    chosen = np.where(random.random((count, 1)) < 0.6, windows - 1, random.integers(windows))
    # Sorting by this shuffles the k of each window, and puts the nearest windows first.
    distance = np.abs(np.arange(k) // sizes - chosen) + random.random((count, k))
    places: Array = distance.argsort(axis=1)[:, np.arange(terms) % k]
    return places


def _scales(
    signature: Signature, random: Generator, exponents: Array, places: Array, relations: _Relations
) -> tuple[tuple[Array, ...], Array]:
    """Both operands' scales, and the exponent that they give each term.

    The first term in a block chooses its scales. One that cancels its parent copies the parent's.
    """
    if not signature.scaling:
        return (), np.zeros_like(exponents)
    fmt, block = signature.scaling
    highest = signature.a_format.emax + signature.b_format.emax
    count, terms = exponents.shape
    rows, blocks = np.arange(count), places // block
    shape = count, scale_count(signature)
    fractions = random.integers(1 << fmt.fraction_bits, size=(2, *shape))
    fractions[random.random(fractions.shape) < 0.5] = 0
    shifts = random.integers(-2, 3, shape)
    is_chosen = np.zeros(shape, bool)
    for term in range(terms):
        own, parent = blocks[:, term], blocks[rows, relations.parents[:, term]]
        cancels, is_first = relations.cancels[:, term], ~is_chosen[rows, own]
        # The operands are left in the upper half of their range, so that smaller terms fit below them.
        wanted = exponents[:, term] - random.integers(highest // 2, highest + 1, count)
        wanted = np.where(cancels, shifts[rows, parent], wanted)
        shifts[rows, own] = np.where(is_first, wanted, shifts[rows, own])
        copies = cancels & is_first
        fractions[:, copies, own[copies]] = fractions[:, copies, parent[copies]]
        is_chosen[rows, own] = True
    halves = np.clip([shifts // 2, shifts - shifts // 2], fmt.emin, fmt.emax)
    words = np.minimum(((halves + fmt.bias) << fmt.fraction_bits) | fractions, fmt.largest_magnitude)
    return tuple(words.astype(fmt.word_dtype)), halves.sum(axis=0)[rows[:, None], blocks]


def _related_factors(
    signature: Signature, random: Generator, exponents: Array, relations: _Relations, edges: bool
) -> tuple[Array, Array]:
    """The words of a and b for each term, with ties that are powers of two, and pairs that cancel."""
    a_format, b_format = signature.a_format, signature.b_format
    a, b = _factors(signature, random, exponents, edges)
    a = np.where(relations.ties, drawing.without_fraction(a, a_format), a)
    # Short products keep a tie exact, and make a case easier to explain.
    is_short = (random.random(len(a)) < 0.3) | relations.ties.any(axis=1)
    b = np.where(is_short[:, None], drawing.without_fraction(b, b_format), b)
    for term in range(1, a.shape[1]):
        rows = np.flatnonzero(relations.cancels[:, term])
        parents = relations.parents[rows, term]
        a[rows, term], b[rows, term] = negated(a[rows, parents], a_format), b[rows, parents]
    return a, b


def _factors(signature: Signature, random: Generator, exponents: Array, edges: bool) -> tuple[Array, Array]:
    """Words whose products have these exponents, as far as the formats reach. Only edges have subnormals."""
    a, b = signature.a_format, signature.b_format
    a_lowest, b_lowest = a.emin, b.emin
    if edges:
        a_lowest, b_lowest = a.emin - a.fraction_bits, b.emin - b.fraction_bits
    exponents = np.clip(exponents, a_lowest + b_lowest, a.emax + b.emax)
    # a's exponent must leave one for b that b can have.
    low, high = np.maximum(a_lowest, exponents - b.emax), np.minimum(a.emax, exponents - b_lowest)
    of_a = np.clip((exponents + a.emin - b.emin) // 2, low, high)
    if edges:
        choices = [(0.45, of_a), (0.45, random.integers(low, high + 1)), (0.05, low), (0.05, high)]
        of_a = mixture(random, choices, exponents.shape)
    return words_in(a, random, of_a), words_in(b, random, exponents - of_a)
