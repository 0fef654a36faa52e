# mypy: disable-error-code="no-untyped-def"
"""`triton_recursion` over a bigram, in which a state is a token and a step is a product with a matrix.

Products run in float32, on masses divided by the frame's largest and on columns divided by theirs. Every
term is positive, so nothing cancels. A tile that comes out so small that underflow could matter is redone
on the spot in logarithms.

Both kernels take, for each direction: `log_matrices`, [2, classes, classes], the weight of going from a
row's token to a column's, without repeats; `shifts`, [2, classes], each column's largest, or -inf if
nothing enters it; and `matrices`, exp(log_matrices − shifts). `repeats` is P's diagonal.
"""

import triton
import triton.language as tl

from asrkit.fsa.gpu.triton_jit import kernel
from asrkit.fsa.gpu.triton_log import accumulate, exp32, finite_or_zero, log_add, to_log
from asrkit.fsa.gpu.triton_recursion import advance, after_steps, frame_read


@triton.jit
def _may_have_underflowed(product, wanted):
    return tl.min(tl.where(wanted, product, 1.0)) < 1e-25


@triton.jit
def _product_in_logs(s, columns, wanted, classes):
    """Return log Σ over j of exp(s[j] + columns[j · classes]). `s` and `columns` are addresses like `wanted`."""
    top = tl.full(wanted.shape, float("-inf"), tl.float64)
    total = tl.zeros(wanted.shape, tl.float32)
    first = 0
    while first < classes:
        j = (first + tl.arange(0, 4)).to(tl.int64)
        real = tl.expand_dims(wanted, -1) & (j < classes)
        terms = tl.load(tl.expand_dims(s, -1) + j, real, float("-inf"))
        terms += tl.load(tl.expand_dims(columns, -1) + j * classes, real, 0.0).to(tl.float64)
        top, total = accumulate(top, total, terms)
        first += 4
    return to_log(top, total)


@kernel
def narrow_kernel(
    x, frames, matrices, log_matrices, shifts, repeats, states, span, classes, width,
    TOKENS: tl.constexpr,
):  # fmt: skip
    """Take all steps of one utterance in one direction. The matrix and the masses stay in registers."""
    row = tl.program_id(0).to(tl.int64)
    direction = tl.program_id(1)
    length = tl.load(frames + row)
    c = tl.arange(0, TOKENS)
    real = c < classes
    columns = direction * classes * classes + c
    matrix = tl.load(matrices + c[:, None] * classes + columns[None, :], real[:, None] & real[None, :], 0.0)
    shift = tl.load(shifts + direction * classes + c, real, float("-inf")).to(tl.float64)
    repeat = tl.load(repeats + c, real, 0.0).to(tl.float64)

    s = tl.where(c == 0, 0.0, float("-inf")).to(tl.float64)
    b = s
    n = s
    step = 0
    while step < length:
        now = after_steps(states, direction, step, span, width) + row * classes
        outputs = x + (row * span + frame_read(direction, step, length)) * classes
        token_output = tl.load(outputs + c, real & (c > 0), float("-inf"))
        blank_output = tl.load(outputs)

        top = tl.max(s)
        # Given a plain column, the compiler spreads the sum over a warp's threads, with 19 times the shuffles.
        masses = tl.trans(exp32(s - finite_or_zero(top))[None, :])
        product = tl.sum(matrix * masses, 0)
        entering = to_log(top, product) + shift
        wanted = top + shift > float("-inf")
        if _may_have_underflowed(product, wanted):
            tl.debug_barrier()  # other threads have stored what this reads
            entering = _product_in_logs(now + 0 * c, log_matrices + columns, wanted, classes)

        arriving = log_add(entering, log_add(n, b + repeat))  # the inner sum does not wait for the product
        s, b, n = advance(s, arriving, token_output, blank_output, now + 3 * width + c, width, real)
        step += 1


@kernel
def wide_kernel(
    x, frames, matrices, log_matrices, shifts, repeats, states, span, classes, width, step,
    ROWS: tl.constexpr, TOKENS: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Take one step for some tokens of `ROWS` utterances, in one direction, on the tensor cores.

    A launch for each step is what lets an utterance spread over many programs: none waits for another.
    """
    c = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[None, :]
    row = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    direction = tl.program_id(2)
    length = tl.load(frames + row, row * classes < width, 0)
    running = step < length
    real = running & (c < classes)
    now = after_steps(states, direction, step, span, width) + row * classes
    columns = direction.to(tl.int64) * classes * classes + c

    # The largest mass is found along the way, and what has been summed so far is scaled down to it.
    top = tl.full([ROWS, 1], float("-inf"), tl.float64)
    product = tl.zeros([ROWS, TOKENS], tl.float32)
    first = 0
    while first < classes:
        j = (first + tl.arange(0, DEPTH)).to(tl.int64)
        masses = tl.load(now + j[None, :], running & (j < classes)[None, :], float("-inf"))
        matrix = tl.load(
            matrices + j[:, None] * classes + columns, (j < classes)[:, None] & (c < classes), 0.0
        )
        new_top = tl.maximum(top, tl.max(masses, 1)[:, None])
        divisor = finite_or_zero(new_top)
        product *= exp32(top - divisor)
        product += tl.dot(exp32(masses - divisor), matrix, input_precision=PRECISION)
        top = new_top
        first += DEPTH

    shift = tl.load(shifts + direction * classes + c, c < classes, float("-inf")).to(tl.float64)
    entering = to_log(top, product) + shift
    wanted = top + shift > float("-inf")
    if _may_have_underflowed(product, wanted):
        entering = _product_in_logs(now + 0 * c, log_matrices + columns + 0 * row, wanted, classes)

    outputs = x + (row * span + frame_read(direction, step, length)) * classes
    token_output = tl.load(outputs + c, real & (c > 0), float("-inf"))
    blank_output = tl.load(outputs, running, 0.0)
    s = tl.load(now + c, real, 0.0)
    b = tl.load(now + width + c, real, 0.0)
    n = tl.load(now + 2 * width + c, real, 0.0)
    entering = log_add(entering, b + tl.load(repeats + c, c < classes, 0.0).to(tl.float64))
    advance(s, log_add(n, entering), token_output, blank_output, now + 3 * width + c, width, real)
