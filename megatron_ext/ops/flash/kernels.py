"""This is the Triton device code of flash attention under spans, which `__init__.py` launches.

The method is FlashAttention-2 (Dao, 2023). The backward pass is two kernels, one for the queries
and one for the keys and values, so that no gradient is summed with atomics and every result repeats
bit for bit.

A tensor arrives as a pointer and the strides of its batch, head and sequence axes. A program owns
one tile of `M` queries or `N` keys of one head. It visits the tiles of the other side in two loops:
those that the spans show whole, which need no mask, and those that they cut.
"""

# mypy: disable-error-code="no-untyped-def"
# Triton reads annotations as types of its own, so only compile-time constants carry one.

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
FAR = tl.constexpr(2**30)
# Triton would compile again for a size that is 1 or a multiple of 16.
kernel = triton.jit(do_not_specialize=["queries", "keys", "heads", "group"])


@triton.jit
def _program(length, heads, TILE: tl.constexpr):
    """Return this program's row of the batch, its head and its tile."""
    tiles = tl.cdiv(length, TILE)
    matrix = tl.program_id(0) // tiles
    return matrix // heads, matrix % heads, tl.program_id(0) % tiles


@triton.jit
def _matrix(X, strides, row, head):
    return X + row.to(tl.int64) * strides[0] + head.to(tl.int64) * strides[1]


@triton.jit
def _load(X, stride, first, length, TILE: tl.constexpr, D: tl.constexpr, W: tl.constexpr,
          CUT: tl.constexpr):  # fmt: skip
    """Load `[TILE, W]` from a `[length, D]` matrix, with zeros past its edges."""
    at, column = tl.arange(0, TILE)[:, None], tl.arange(0, W)[None, :]
    X += first.to(tl.int64) * stride + (at * stride + column)
    if CUT:
        return tl.load(X, (first + at < length) & (column < D), 0.0)
    elif D < W:
        return tl.load(X, column < D, 0.0)
    else:
        return tl.load(X)


@triton.jit
def _store(X, stride, first, length, values, D: tl.constexpr):
    at, column = tl.arange(0, values.shape[0])[:, None], tl.arange(0, values.shape[1])[None, :]
    X += first.to(tl.int64) * stride + (at * stride + column)
    tl.store(X, values.to(X.dtype.element_ty), (first + at < length) & (column < D))


@triton.jit
def _dot(a, b, total=None):
    return tl.dot(a, b, total, input_precision="ieee")


@triton.jit
def _spans(SPANS, row, m, queries):
    SPANS += (row.to(tl.int64) * queries + m) * 2
    return tl.load(SPANS, m < queries, 0), tl.load(SPANS + 1, m < queries, 0)


@triton.jit
def _whole_tiles(low, inner_low, inner_high, high, TILE: tl.constexpr):
    """Round `[low, high)` outwards to tiles, and the interval inside it inwards."""
    high = tl.cdiv(high, TILE) * TILE
    low = tl.minimum(low // TILE * TILE, high)
    inner_low = tl.minimum(tl.maximum(tl.cdiv(inner_low, TILE) * TILE, low), high)
    return low, inner_low, tl.maximum(tl.minimum(inner_high // TILE * TILE, high), inner_low), high


@triton.jit
def _key_tiles(start, end, is_query, N: tl.constexpr):
    """Bound the keys that some query of a tile sees, and inside them those that all see."""
    low, inner_high = tl.min(tl.where(start < end, start, FAR)), tl.where(is_query, end, FAR)
    return _whole_tiles(low, tl.max(start), tl.min(inner_high), tl.max(end), N)


@triton.jit
def _mix(x):
    """Hash 32 bits, so that each decides the result's high ones. The factors are lowbias32's."""
    x *= 0x7FEB352D
    return (x ^ x >> 15) * 0x846CA68B


@triton.jit
def _dropout_seeds(SEED, matrix):
    """Draw one seed for the queries and one for the keys of a head's matrix, with Philox."""
    of_queries, of_keys, _, _ = tl.randint4x(tl.load(SEED), matrix)
    return of_queries.to(tl.uint32), of_keys.to(tl.uint32)


@triton.jit
def _dropout(seeds, m, n, dropout_p):
    """Return 0 for a dropped weight and 1 / (1 - p) for a kept one, from its place alone.

    A score costs two multiplications, where Philox would take forty.
    """
    of_query, of_key = _mix(m.to(tl.uint32) + seeds[0]), _mix(n.to(tl.uint32) ^ seeds[1])
    bits = _mix((of_query ^ of_query >> 16) + (of_key ^ of_key >> 13))
    is_kept = (bits >> 8).to(tl.int32) >= tl.cast(dropout_p * 16777216, tl.int32)
    return tl.where(is_kept, 1 / (1 - dropout_p), 0.0)


@kernel
def forward(Q, K, V, OUT, LSE, SPANS, SEED, q_strides, k_strides, v_strides, out_strides,
            queries, keys, heads, group, scale, dropout_p,
            D: tl.constexpr, W: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
            DROPOUT: tl.constexpr):  # fmt: skip
    row, head, tile = _program(queries, heads, M)
    top = (tl.cdiv(queries, M) - 1 - tile) * M  # the longest spans start first
    m, matrix, scale = top + tl.arange(0, M), row * heads + head, scale * LOG2_E
    start, end = _spans(SPANS, row, m, queries)
    q = _load(_matrix(Q, q_strides, row, head), q_strides[2], top, queries, M, D, W, True)
    K, V = _matrix(K, k_strides, row, head // group), _matrix(V, v_strides, row, head // group)
    low, inner_low, inner_high, high = _key_tiles(start, end, m < queries, N)

    out, total = tl.zeros([M, W], tl.float32), tl.zeros([M], tl.float32)
    max_score = tl.full([M], -1e30, tl.float32)
    if DROPOUT:
        seeds = _dropout_seeds(SEED, matrix)
    for cut in tl.static_range(2):
        count = high - low - (inner_high - inner_low) if cut else inner_high - inner_low
        for step in range(0, count, N):
            first = _nth_tile(step, low, inner_low, inner_high, cut)
            n = (first + tl.arange(0, N))[None, :]
            scores = _dot(q, _load(K, k_strides[2], first, keys, N, D, W, cut).T)
            if cut:
                scores = tl.where((n >= start[:, None]) & (n < end[:, None]), scores, -float("inf"))
            grown = tl.maximum(max_score, tl.max(scores, 1) * scale)
            weights = tl.exp2(scores * scale - grown[:, None])
            shrink = tl.exp2(max_score - grown)
            total, max_score = total * shrink + tl.sum(weights, 1), grown
            if DROPOUT:
                weights *= _dropout(seeds, m[:, None], n, dropout_p)
            v = _load(V, v_strides[2], first, keys, N, D, W, cut)
            out = _dot(weights.to(v.dtype), v, out * shrink[:, None])

    total = tl.where(total == 0, 1.0, total)  # an empty span
    out *= (1 / total)[:, None]
    _store(_matrix(OUT, out_strides, row, head), out_strides[2], top, queries, out, D)
    tl.store(LSE + matrix.to(tl.int64) * queries + m, max_score + tl.log2(total), m < queries)


@triton.jit(do_not_specialize=["groups", "splits", "group", "queries"])
def merge_splits(PARTS, PARTS_LSE, OUT, LSE, out_strides, groups, splits, group, queries,
                 D: tl.constexpr, W: tl.constexpr):  # fmt: skip
    """Join one query's outputs for the splits of its keys, `[b, groups, splits, group, s, D]`."""
    own, column = tl.program_id(0), tl.arange(0, W)
    in_group, matrix = group * queries, tl.program_id(0) // queries
    first = own // in_group * splits * in_group + own % in_group
    out, total = tl.zeros([W], tl.float32), tl.zeros([], tl.float32)
    most = tl.full([], -1e30, tl.float32)
    for split in range(splits):
        at = first + split * in_group
        lse, part = tl.load(PARTS_LSE + at), tl.load(PARTS + at * D + column, column < D, 0.0)
        grown = tl.maximum(most, lse)
        shrink, share = tl.exp2(most - grown), tl.exp2(lse - grown)
        out, total, most = out * shrink + part * share, total * shrink + share, grown
    OUT = _matrix(OUT, out_strides, matrix // (groups * group), matrix % (groups * group))
    OUT += own % queries * out_strides[2] + column
    tl.store(OUT, (out / total).to(OUT.dtype.element_ty), column < D)
    tl.store(LSE + own, most + tl.log2(total))


@triton.jit
def _nth_tile(step, low, inner_low, inner_high, CUT: tl.constexpr):
    """Return where a loop's next tile starts. The cut tiles lie on both sides of the whole ones."""
    if CUT:
        return low + step + tl.where(low + step < inner_low, 0, inner_high - inner_low)
    else:
        return inner_low + step


@kernel
def backward_queries(Q, K, V, OUT, GRAD, DQ, LSE, DELTA, SPANS, SEED,
                     q_strides, k_strides, v_strides, out_strides, grad_strides, dq_strides,
                     queries, keys, heads, group, scale, dropout_p,
                     D: tl.constexpr, W: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
                     DROPOUT: tl.constexpr):  # fmt: skip
    """Write q's gradient, and `DELTA` for `backward_keys`: each output times its gradient."""
    row, head, tile = _program(queries, heads, M)
    top = (tl.cdiv(queries, M) - 1 - tile) * M
    m, matrix = top + tl.arange(0, M), row * heads + head
    start, end = _spans(SPANS, row, m, queries)
    Q, OUT = _matrix(Q, q_strides, row, head), _matrix(OUT, out_strides, row, head)
    GRAD, own = _matrix(GRAD, grad_strides, row, head), matrix.to(tl.int64) * queries + m
    q = _load(Q, q_strides[2], top, queries, M, D, W, True)
    grad = _load(GRAD, grad_strides[2], top, queries, M, D, W, True)
    out = _load(OUT, out_strides[2], top, queries, M, D, W, True)
    # Where one key has nearly all of the weight, `d_weights - delta` cancels, so sum a size wider.
    out = out.to(tl.float64 if out.dtype == tl.float32 else tl.float32)
    delta, lse = tl.sum(out * grad, 1).to(tl.float32), tl.load(LSE + own, m < queries, 0.0)
    tl.store(DELTA + own, delta, m < queries)
    K, V = _matrix(K, k_strides, row, head // group), _matrix(V, v_strides, row, head // group)
    low, inner_low, inner_high, high = _key_tiles(start, end, m < queries, N)

    dq = tl.zeros([M, W], tl.float32)
    if DROPOUT:
        seeds = _dropout_seeds(SEED, matrix)
    for cut in tl.static_range(2):
        count = high - low - (inner_high - inner_low) if cut else inner_high - inner_low
        for step in range(0, count, N):
            first = _nth_tile(step, low, inner_low, inner_high, cut)
            n = (first + tl.arange(0, N))[None, :]
            k = _load(K, k_strides[2], first, keys, N, D, W, cut)
            v = _load(V, v_strides[2], first, keys, N, D, W, cut)
            exponents = _dot(q, k.T) * (scale * LOG2_E) - lse[:, None]
            if cut:
                is_visible = (n >= start[:, None]) & (n < end[:, None])
                exponents = tl.where(is_visible, exponents, -float("inf"))
            d_weights = _dot(grad, v.T)
            if DROPOUT:
                d_weights *= _dropout(seeds, m[:, None], n, dropout_p)
            dq = _dot((tl.exp2(exponents) * (d_weights - delta[:, None])).to(k.dtype), k, dq)
    _store(_matrix(DQ, dq_strides, row, head), dq_strides[2], top, queries, dq * scale, D)


@kernel
def backward_keys(Q, K, V, GRAD, DK, DV, LSE, DELTA, SPANS, SEED, READERS,
                  q_strides, k_strides, v_strides, grad_strides, dk_strides,
                  queries, keys, heads, group, scale, dropout_p,
                  D: tl.constexpr, W: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
                  DROPOUT: tl.constexpr):  # fmt: skip
    """Write the gradients of k and v. `READERS` bounds the queries that see each tile of keys."""
    row, key_head, tile = _program(keys, heads // group, N)
    left = tile * N
    n = (left + tl.arange(0, N))[:, None]
    k = _load(_matrix(K, k_strides, row, key_head), k_strides[2], left, keys, N, D, W, True)
    v = _load(_matrix(V, v_strides, row, key_head), v_strides[2], left, keys, N, D, W, True)
    READERS += (row * tl.cdiv(keys, N) + tile) * 4
    low, inner_low, inner_high, high = _whole_tiles(
        tl.load(READERS), tl.load(READERS + 1), tl.load(READERS + 2), tl.load(READERS + 3), M
    )

    dk, dv = tl.zeros([N, W], tl.float32), tl.zeros([N, W], tl.float32)
    for head in range(key_head * group, key_head * group + group):
        matrix = row * heads + head
        own = matrix.to(tl.int64) * queries
        if DROPOUT:
            seeds = _dropout_seeds(SEED, matrix)
        QS = _matrix(Q, q_strides, row, matrix - row * heads)
        GRADS = _matrix(GRAD, grad_strides, row, matrix - row * heads)
        for cut in tl.static_range(2):
            count = high - low - (inner_high - inner_low) if cut else inner_high - inner_low
            for step in range(0, count, M):
                first = _nth_tile(step, low, inner_low, inner_high, cut)
                m = first + tl.arange(0, M)
                q = _load(QS, q_strides[2], first, queries, M, D, W, cut)
                grad = _load(GRADS, grad_strides[2], first, queries, M, D, W, cut)
                lse = tl.load(LSE + own + m, m < queries, 0.0)
                delta = tl.load(DELTA + own + m, m < queries, 0.0)
                exponents = _dot(k, q.T) * (scale * LOG2_E) - lse[None, :]  # [N, M]
                if cut:
                    start, end = _spans(SPANS, row, m, queries)
                    is_visible = (n >= start[None, :]) & (n < end[None, :])
                    exponents = tl.where(is_visible, exponents, -float("inf"))
                weights, d_weights = tl.exp2(exponents), _dot(v, grad.T)
                kept = weights
                if DROPOUT:
                    factor = _dropout(seeds, m[None, :], n, dropout_p)
                    kept, d_weights = weights * factor, d_weights * factor
                dv = _dot(kept.to(v.dtype), grad, dv)
                dk = _dot((weights * (d_weights - delta[None, :])).to(q.dtype), q, dk)
    _store(_matrix(DK, dk_strides, row, key_head), dk_strides[2], left, keys, dk * scale, D)
    _store(_matrix(DV, dk_strides, row, key_head), dk_strides[2], left, keys, dv, D)
