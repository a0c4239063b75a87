"""A sum that aligns its terms: in int32 where they provably fit, and otherwise in float64.

With E the largest exponent, each term is multiplied by 2^(bits - E), which is exact, and rounded to an
integer, which is its cut. The integers add up to a count of the finest unit that any term keeps.
"""

from functools import reduce
from operator import add, or_
from typing import NamedTuple

from mxemu.kernels.simd.floats import has_sign_bit, is_finite, power_of_two, with_sign_of
from mxemu.kernels.simd.guard import HIGHEST_SUM, LOWEST_BIT, OFFSETS, OPERAND_WINDOW, TooWideError
from mxemu.kernels.simd.ir import F32, F64, I32, LaneType, Vec, maximum, minimum, where
from mxemu.kernels.simd.rounding import SPARE_BITS, round_to_integer, to_float32_toward_zero, to_int32
from mxemu.kernels.simd.terms import HeldTerm, StepTerms
from mxemu.model.formats import FP32
from mxemu.model.rules.datapath import Product, Sum, Term
from mxemu.model.rules.limits import aligned_width, reach

_INT32_LIMIT = 2**31
# An arithmetic shift by this much leaves only the sign, as any longer one would.
_SIGN_SHIFT = 31
# With more bits, 2^(bits - E) could leave float32's range at the guard's lowest E.
_MOST_INT32_BITS = FP32.emax - 1 + LOWEST_BIT
# The exponent of float32's least subnormal.
_LEAST_FLOAT32 = FP32.emin - FP32.fraction_bits
# Under the guard 64 products, enlarged 4 times by rounding, stay below 2^this.
_HIGHEST_PRODUCT_SUM = 2 * OPERAND_WINDOW[1] + 8
# In the wide form a sum without an exponent has `lowest`, which an offset raises by less than this.
_BEYOND_OFFSETS = 17
# So many products are worth a pass over the rows of their own. It takes more if the step has other sums of
# products, which the processor can overlap with them.
_LONG_ALONE, _LONG_AMONG_OTHERS = 4, 16


class _Int32Group(NamedTuple):
    """Neighbouring terms whose counts add up within an int32."""

    terms: list[Term]
    bound: float


def aligned_sum(terms: StepTerms, node: Sum) -> HeldTerm:
    return _AlignedSum(terms, node).result()


class _AlignedSum:
    def __init__(self, terms: StepTerms, node: Sum) -> None:
        assert node.align
        self.terms, self.node, self.align = terms, node, node.align
        self.finest = max(map(node.bits_of, node.terms))
        self.complements = node.align.cut == "complement"
        self.rounding = "rz" if self.complements else node.align.cut

        floor = terms.lowest if node.align.floor is None else max(node.align.floor, terms.lowest)
        self.largest = terms.largest_exponent(node.terms, with_offsets=True)
        self.top = maximum(self.largest, floor)
        """E."""
        self.exponent = self.top
        """Of a sum that does not round. Neither the floor nor the offsets count in it."""
        if not node.round and (floor > terms.lowest or any(term.offset for term in node.terms)):
            self.exponent = maximum(terms.largest_exponent(node.terms, with_offsets=False), terms.lowest)

    def result(self) -> HeldTerm:
        terms, node = self.terms, self.node
        products = sum(isinstance(term, Product) for term in node.terms)
        is_long = products >= (_LONG_ALONE if products == terms.unit.step else _LONG_AMONG_OTHERS)
        if is_long:
            self._next_pass()

        if self._fits_int32():
            counts = self._int32_counts()
            if node.round:
                # Without AVX-512, rounding a count takes so many instructions that it is worth a pass too.
                if is_long and not self.top.function.has_avx512:
                    self.top, *counts = terms.next_pass(self.top, *counts)
                return HeldTerm(self._with_specials(self._finished_counts(counts)))
            count = counts[0] if len(counts) == 1 else _added_in_float64(counts)
        else:
            count = self._float64_count()
            if node.round:
                return HeldTerm(self._finished(count))
        if terms.has_signed_zero(node):
            # A count cannot hold that sign.
            return HeldTerm(self._finished(count.to(F64)), self.exponent)
        return HeldTerm(count, self.exponent, self.top, self.finest)

    def _next_pass(self) -> None:
        """Find E for every row before the first row goes on. Only what is used later is stored."""
        largest = self.largest if self.complements else self.top
        self.top, self.exponent, self.largest = self.terms.next_pass(self.top, self.exponent, largest)

    # Whether int32 will do.

    def _bound(self, term: Term) -> float:
        """Of a term's magnitude after its cut, in the finest unit."""
        exact = reach(term, self.terms.datapath, self.terms.unit.formats) * 2.0 ** (self.finest - term.offset)
        own_unit = 2.0 ** (self.finest - self.node.bits_of(term))
        return exact + own_unit

    def _total_bound(self) -> float:
        return sum(map(self._bound, self.node.terms))

    def _fits_int32(self) -> bool:
        terms, node = self.terms, self.node
        if not terms.guarded or self.finest > _MOST_INT32_BITS or self.align.wrap is not None:
            return False
        # A count has no Inf or NaN. Only a sum that rounds becomes a float again, and can get them back.
        may_meet_specials = not terms.finite and not all(isinstance(term, Product) for term in node.terms)
        if may_meet_specials and not node.round:
            return False
        if self.complements and self._total_bound() >= _INT32_LIMIT:
            return False
        if any(self._bound(term) >= _INT32_LIMIT for term in node.terms):
            return False
        return all(self._is_cut_by_shifting(term) or terms.type_of(term) == F32 for term in node.terms)

    def _is_cut_by_shifting(self, term: Term) -> bool:
        """Whether a term is an int32 count, which an arithmetic shift rounds down."""
        if isinstance(term, Product) or self.align.cut != "rd":
            return False
        return self.terms.held(term).is_int32_count

    def _groups(self) -> list[_Int32Group]:
        """As few as possible."""
        groups = [_Int32Group([], 0)]
        for term in self.node.terms:
            if groups[-1].bound + self._bound(term) >= _INT32_LIMIT:
                groups.append(_Int32Group([], 0))
            last = groups[-1]
            groups[-1] = _Int32Group([*last.terms, term], last.bound + self._bound(term))
        return groups

    # Scaling a term, before its cut.

    def _scales(self, real: LaneType) -> dict[int, Vec]:
        """2^(bits - E), for each width that a term has."""
        widths = sorted(set(map(self.node.bits_of, self.node.terms)))
        scales = {bits: power_of_two(bits - self.top, real) for bits in widths}
        if not self.complements:
            return scales
        # A complement moves outward each term whose sign differs from the last term's. Mirrored so that the
        # last term is positive, those are just the negative ones.
        last = self._last_term().to(real)
        return {bits: with_sign_of(last, scale) for bits, scale in scales.items()}

    def _last_term(self) -> Vec:
        last = self.node.terms[-1]
        return self.terms.value(last, self.terms.type_of(last))

    def _scaled(self, term: Term, scales: dict[int, Vec], real: LaneType) -> Vec:
        value = self.terms.value(term, real)
        scaled = value * scales[self.node.bits_of(term)]
        if real == F32 and self._may_vanish(term):
            # Such a term is far below one unit even unscaled, and so is cut alike.
            scaled = where(scaled.equals(0), value, scaled)
        if term.drop is None:
            return scaled
        is_dropped = self._is_dropped(term)
        if not self.terms.guarded:
            is_dropped = is_dropped & is_finite(scaled)
        # A complement moves a zero too, according to its sign.
        return where(is_dropped, with_sign_of(scaled, 0) if self.complements else 0, scaled)

    def _may_vanish(self, term: Term) -> bool:
        """Whether scaling can take a float32 to zero, where a directed cut must still see it."""
        if self.rounding in ("rz", "rne", "rna"):
            return False
        if isinstance(term, Product):
            least_term, highest_other = 2 * OPERAND_WINDOW[0], HIGHEST_SUM
        elif isinstance(term, Sum):
            least_term, highest_other = LOWEST_BIT, HIGHEST_SUM
        else:
            least_term, highest_other = LOWEST_BIT, _HIGHEST_PRODUCT_SUM
        highest_top = highest_other + max(OFFSETS)
        return least_term + self.node.bits_of(term) - highest_top < _LEAST_FLOAT32

    def _is_dropped(self, term: Term) -> Vec:
        assert term.drop is not None
        return self.terms.largest_exponent([term], with_offsets=False) < self.top - term.drop

    # Cutting and adding.

    def _int32_counts(self) -> list[Vec]:
        """The count of each group."""
        scales = self._scales(F32)

        def in_finest_units(term: Term) -> Vec:
            units = self._shifted(term) if self._is_cut_by_shifting(term) else self._converted(term, scales)
            return units << (self.finest - self.node.bits_of(term))

        counts = [self.terms.loops.total_of(in_finest_units, group.terms) for group in self._groups()]
        return [self._unmirrored(count) for count in counts]

    def _converted(self, term: Term, scales: dict[int, Vec]) -> Vec:
        scaled = self._scaled(term, scales, F32)
        units = to_int32(scaled, self.rounding)
        if self.complements and term is not self.node.terms[-1]:
            minus_one_if_negative = scaled.bits().shifted_down(_SIGN_SHIFT)
            return units + minus_one_if_negative
        return units

    def _shifted(self, term: Term) -> Vec:
        """A count of 2^(its top - its bits) as one of 2^(E - bits), rounded down."""
        count = self.terms.held(term)
        assert count.top is not None
        more_bits = self.node.bits_of(term) - count.bits
        # E is at least the count's top plus its offset. So after this constant shift up, the shift that
        # varies is always down.
        up = max(more_bits - term.offset, 0)
        down = self.top - count.top + (up - more_bits)
        units = (count.value << up).shifted_down(minimum(down, _SIGN_SHIFT))
        return units if term.drop is None else where(self._is_dropped(term), 0, units)

    def _float64_count(self) -> Vec:
        if aligned_width(self.node, self.terms.datapath, self.terms.unit.formats) > F64.fraction_bits + 1:
            raise TooWideError
        scales = self._scales(F64)
        count = self.top.function.constant(0, F64)
        for term in self.node.terms:
            scaled = self._scaled(term, scales, F64)
            units = round_to_integer(scaled, self.rounding)
            if self.complements:
                units = where(has_sign_bit(scaled), units - 1, units)
            count = count + units * 2.0 ** (self.finest - self.node.bits_of(term))
        if self.align.wrap is not None:
            modulus = 2.0 ** (self.finest + self.align.wrap)
            carries = round_to_integer(count * (1 / modulus), "rz") * modulus
            count = where(is_finite(count), count - carries, count)
        return self._unmirrored(count)

    def _unmirrored(self, count: Vec) -> Vec:
        """Undo what `_scales` did for a complement."""
        if not self.complements:
            return count
        count = where(has_sign_bit(self._last_term()), 0 - count, count)
        # A sum of nothing but zeros is not aligned at all, so none of them moves.
        least_real_exponent = self.terms.lowest if self.terms.guarded else self.terms.lowest + _BEYOND_OFFSETS
        all_zero = self.largest < least_real_exponent
        if count.type.is_float:
            all_zero = all_zero & is_finite(count)
        return where(all_zero, 0, count)

    # From a count back to a float.

    def _finished_counts(self, counts: list[Vec]) -> Vec:
        """The groups' counts are added in int32 too, and again in float64 if that overflowed.

        It does only when nearly all terms are as large as can be, with one sign.
        """
        total, overflows = counts[0], []
        for count in counts[1:]:
            before, total = total, total + count
            # The sign bit is set where the sum's sign differs from those of both its terms.
            overflows.append((total ^ before) & (total ^ count))
        in_int32 = self._finished(total)
        if not overflows:
            return in_int32
        overflowed = reduce(or_, overflows) < 0
        return total.function.unless_rare(
            overflowed, in_int32, lambda: self._finished(_added_in_float64(counts))
        )

    def _finished(self, count: Vec) -> Vec:
        if count.type == I32:
            count = self._as_float(count)
        total = count * power_of_two(self.top - self.finest, count.type)
        return self.terms.finished(self.node, total, zero="plus")

    def _as_float(self, count: Vec) -> Vec:
        """An int32 count as a float that rounds as the count does."""
        how = self.node.round
        assert how
        is_exact_in_float32 = self._total_bound() <= 2 ** (F32.fraction_bits + 1)
        if is_exact_in_float32 or self.terms.rounder.host_type(how) == F32:
            return count.to(F32)
        bits = how.bits_in(self.terms.unit.d_format)
        if how.mode == "rz" and bits <= F32.fraction_bits:
            return to_float32_toward_zero(count, sticky=False)
        if bits + SPARE_BITS <= F32.fraction_bits:
            return to_float32_toward_zero(count, sticky=True)
        return count.to(F64)

    def _with_specials(self, value: Vec) -> Vec:
        """An integer has no Inf or NaN, so those of the terms go round it."""
        floats = [
            x for x in self.node.terms if not isinstance(x, Product) and not self._is_cut_by_shifting(x)
        ]
        if self.terms.finite or not floats:
            return value
        special = reduce(add, (self.terms.value(term, F32) for term in floats))
        return where(is_finite(special), value, special.to(value.type))


def _added_in_float64(counts: list[Vec]) -> Vec:
    return reduce(add, (count.to(F64) for count in counts))
