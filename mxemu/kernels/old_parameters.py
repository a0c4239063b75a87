"""A named rule as `steps` reads it, for the search over named rules."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from mxemu.formats import FP16, Array
from mxemu.kernels.simd.carriers import carrier_nan
from mxemu.kernels.softfloat import Record, as_record
from mxemu.units.record import Unit
from mxemu.units.rules import (
    CAST_ROUNDINGS,
    FAMILIES,
    FLUSH_SITES,
    GroupedRule,
    LoweredRule,
)

_ROUNDING_FIELDS = ("rounding", "align_rounding", "merge_rounding", "add_rounding")
_NUMBER_FIELDS = (
    *("step", "groups", "align_bits", "result_bits", "exponent_floor", "carry_bits", "group_bits"),
    *("sum_bits", "c_bits", "c_cutoff", "normalised_bits"),
    *("normalise_products", "product_overflow", "signed_zeros"),
)


class Parameters(NamedTuple):
    rule: Record
    read_a: Record
    read_b: Record
    group_of: Array


@lru_cache(maxsize=4096)
def parameters(unit: Unit) -> Parameters:
    """A unit as the kernel reads it. A field that its rule lacks, or that is None, becomes 0."""
    rule, result = unit.rule, unit.d_format
    fields = rule.parameters()
    per_product = (
        fields.get("normalise_products") or fields.get("product_overflow") or "products" in rule.flush
    )
    record = as_record(
        family=list(FAMILIES).index(rule.family),
        **{name: fields.get(name) or 0 for name in _NUMBER_FIELDS},
        **{name: CAST_ROUNDINGS.index(fields.get(name, "rz")) for name in _ROUNDING_FIELDS},
        **{f"flush_{site}": site in rule.flush for site in FLUSH_SITES},
        # The pairwise rule flushes a product only after rounding it.
        checks_products=bool(per_product) and rule.family != "pairwise",
        serial=fields.get("order") == "serial",
        saturate=rule.overflow == "saturate",
        nan=int(np.uint64(carrier_nan(unit)).view(np.int64)),
        emin=result.emin,
        emax=result.emax,
        fraction_bits=result.fraction_bits,
    )
    read_a, read_b = (
        as_record(
            flush=name in rule.flush,
            emin=FP16.emin if isinstance(rule, LoweredRule) else fmt.emin,
            scale_block=unit.scaling.block if unit.scaling else 0,
            scale_sets_exponent=isinstance(rule, GroupedRule),
        )
        for name, fmt in (("a", unit.a_format), ("b", unit.b_format))
    )
    group_of = np.arange(rule.step, dtype=np.int64) // fields.get("group_run", 1) % fields.get("groups", 1)
    return Parameters(record, read_a, read_b, group_of)
