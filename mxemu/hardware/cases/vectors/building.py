"""From drafts in exact numbers to vectors in words. A draft that the formats cannot hold is dropped."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from fractions import Fraction

from mxemu.hardware.cases.dot_products import Signature
from mxemu.hardware.cases.vectors.feature import (
    AnswerKind,
    Claim,
    Draft,
    FactorPair,
    Feature,
    TargetedVector,
    VectorOutcome,
)
from mxemu.hardware.cases.vectors.space import Space
from mxemu.hardware.cases.vectors.words import (
    UnrepresentableError,
    binade,
    factor,
    is_subnormal,
    two,
    word_of,
)
from mxemu.model.formats import Format

_Products = Mapping[int, Fraction | FactorPair]
_Pair = tuple[int, int]


def build(feature: Feature, signature: Signature, earlier: Collection[str]) -> list[TargetedVector]:
    """A feature's vectors, each after its control. They can only rest on the `earlier` features."""
    vectors: dict[str, TargetedVector] = {}
    for draft in feature.drafts(Space(signature)):
        with suppress(UnrepresentableError):
            parts = [_vector(part, feature, signature, earlier) for part in (draft.control, draft) if part]
            vectors |= {vector.name: vector for vector in parts}
    return list(vectors.values())


def _vector(draft: Draft, feature: Feature, signature: Signature, earlier: Collection[str]) -> TargetedVector:
    pairs, scales = _operands(draft, signature)
    a, b = zip(*(pairs.get(k, (0, 0)) for k in range(signature.k)), strict=True)
    c = word_of(draft.c, signature.c_format)
    outcomes = tuple(_outcome(claim, feature, signature.d_format) for claim in draft.claims)
    sites = [*_subnormal_terms(draft, signature, pairs), *_subnormal_results(draft, signature, outcomes)]
    if draft.control:
        sites += _subnormal_terms(draft.control, signature, _operands(draft.control, signature)[0])
    kept = {f"subnormal-{site}": ("kept",) for site in sites}
    return TargetedVector(
        name=f"{feature.name}/{draft.label}",
        feature=feature.name,
        derivation=feature.derivation,
        signature=signature,
        a=a,
        b=b,
        c=c,
        scale_a=tuple(scale for scale, _ in scales),
        scale_b=tuple(scale for _, scale in scales),
        outcomes=outcomes,
        needs={name: need for name, need in {**kept, **draft.needs}.items() if name in earlier and outcomes},
        control=f"{feature.name}/{draft.control.label}" if draft.control else None,
    )


def _outcome(claim: Claim, feature: Feature, fmt: Format) -> VectorOutcome:
    result = claim.result if isinstance(claim.result, AnswerKind) else word_of(claim.result, fmt)
    return VectorOutcome(result, claim.findings, claim.meaning or feature.describe(claim.findings))


def _subnormal_terms(draft: Draft, signature: Signature, pairs: Mapping[int, _Pair]) -> Iterator[str]:
    """Where a vector has a subnormal, and so would be misread on a device that flushes it."""
    if any(is_subnormal(a, signature.a_format) for a, _ in pairs.values()):
        yield "a"
    if any(is_subnormal(b, signature.b_format) for _, b in pairs.values()):
        yield "b"
    if is_subnormal(word_of(draft.c, signature.c_format), signature.c_format):
        yield "c"
    if any(isinstance(p, Fraction) and binade(p) < signature.d_format.emin for p in draft.products.values()):
        yield "product"


def _subnormal_results(
    draft: Draft, signature: Signature, outcomes: Collection[VectorOutcome]
) -> Iterator[str]:
    if any(isinstance(o.result, int) and is_subnormal(o.result, signature.d_format) for o in outcomes):
        yield "result"
        if signature.k - 1 not in draft.products:
            # A later step may read that result as its c.
            yield "c"


def _operands(draft: Draft, signature: Signature) -> tuple[dict[int, _Pair], list[_Pair]]:
    """The words of a and b at each k that has a product, and of both scales in each block."""
    if not all(0 <= k < signature.k for k in draft.products):
        raise UnrepresentableError
    if signature.scaling is None:
        return _pairs(draft.products, signature, 0), []
    fmt, block = signature.scaling
    pairs: dict[int, _Pair] = {}
    scales = []
    for start in range(0, signature.k, block):
        products = {k: product for k, product in draft.products.items() if start <= k < start + block}
        shift = 0 if draft.scales else _scale_exponent(products, signature, fmt)
        pairs |= _pairs(products, signature, shift)
        if draft.scales and start == 0:
            scale_a, scale_b = draft.scales
        else:
            scale_a, scale_b = two(shift // 2), two(shift - shift // 2)
        scales.append((word_of(scale_a, fmt), word_of(scale_b, fmt)))
    return pairs, scales


def _scale_exponent(products: _Products, signature: Signature, fmt: Format) -> int:
    """The scales carry a block's largest exponent, or as much of it as leaves the rest representable."""
    values = [product for product in products.values() if isinstance(product, Fraction)]
    if len(values) < len(products) or not values:
        return 0
    start = min(max(*map(binade, values), 2 * fmt.emin), 2 * fmt.emax)
    room = signature.a_format.emax + signature.b_format.emax
    for shift in range(start, max(start - room, 2 * fmt.emin) - 1, -1):
        if all(factor(value * two(-shift), signature.a_format, signature.b_format) for value in values):
            return shift
    raise UnrepresentableError


def _pairs(products: _Products, signature: Signature, shift: int) -> dict[int, _Pair]:
    a_format, b_format = signature.a_format, signature.b_format
    pairs = {}
    for k, product in products.items():
        if isinstance(product, FactorPair):
            pairs[k] = word_of(product.a, a_format), word_of(product.b, b_format)
        elif words := factor(product * two(-shift) if shift else product, a_format, b_format):
            pairs[k] = words
        else:
            raise UnrepresentableError
    return pairs
