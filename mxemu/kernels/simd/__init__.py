"""The SIMD path: Python that writes LLVM vector code for one unit, compiled on first use.

Lanes run along N. `driver` walks a product and packs its operands into `panels`; `blocks` runs the
rule's `steps` over two panels; `program` puts the three together. All are written in `ir`.
"""
