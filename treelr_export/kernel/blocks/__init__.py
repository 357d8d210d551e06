"""The block engine, for large batches. Each row is one bit of a vector, so one instruction takes a whole block of
rows (512 on AVX-512) past a split. It takes any model whose trees are not extremely deep.

- `pack` writes its tables and estimates its cost.
- `masks` emits the first half: from the rows to one bit mask for each distinct test.
- `route` emits the second half: from the masks to the sums of the leaf weights.
- `symmetric` packs and recognises trees that need no routing.
"""
