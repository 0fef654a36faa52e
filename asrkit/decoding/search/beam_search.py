"""The compiled Viterbi beam search over H∘graph, with the CTC topology H applied on the fly.

A hypothesis is a state of the graph and the token that it is inside, 0 for blank. From one frame to the next it
makes a move: it goes to blank, stays in its token, or takes an arc with a different token. Epsilon arcs are followed
within the frame, and keep the token. For a transducer, the predictor's context (the last two tokens) takes the
token's place: blank keeps the context, an arc shifts a token into it, and there is no move that stays.

Step 0 follows the epsilon arcs from the start, and step t + 1 reads frame t. Every hypothesis of every step gets a
numbered record with its back-pointer. For a lattice, each move within the lattice beam of the best move into its
hypothesis is also kept, as a link between two records.

Contextual biasing adds a context graph, which is expanded after the main graph in each step. A hypothesis inside an
unfinished phrase already has part of the phrase's bonus, and will die if the phrase does not complete. If it set the
pruning threshold, it could prune the unbiased paths and then leave nothing. So only main-graph hypotheses set it.

The kernels allocate nothing that outlives a call. When an array is full they return which, and the caller repeats
the step with a larger one. Indices are unsigned in the inner loops, which avoids numba's test for negative indices.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from asrkit.core.kernels import in_place_kernel, kernel, prefetch, subroutine
from asrkit.lang.graphs.decoding_graph import ANY_STATE

TO_BLANK = -1
STAY = -2
"""The moves that take no arc. Any other move is an arc's index."""

DONE = 0
NO_PATH = 1
NO_ROOM_FOR_HYPS = 2
NO_ROOM_FOR_RECORDS = 3
NO_ROOM_FOR_LINKS = 4
"""Why `run_steps` returned."""

STATE = 0
_TOKEN = 1
_BUCKET = 2
_QUEUED = 3
"""The columns of an array of hypotheses."""

_MOVE = 0
_PARENT = 1
"""The columns of the back-pointers."""

_AHEAD = 16
"""How many hypotheses ahead the graph is prefetched."""
_BINS = 256
_BEAM_MARGIN = 1.0
"""When max_active prunes a frame, the next frame's beam is that pruning threshold plus this margin."""


class PackedFst(NamedTuple):
    """The kernels' form of the main graph or the context graph, with its scales. It has no cycle of epsilon arcs."""

    start: int
    first_arc: np.ndarray
    target: np.ndarray
    input: np.ndarray
    output: np.ndarray
    cost: np.ndarray
    first_suffix: int
    """Output labels from here on continue a word, and pay no word penalty."""
    lm_scale: float
    word_penalty: float
    max_gain: float
    """An upper bound on what one arc adds to a score, through a negative word penalty or a phrase's bonus."""
    first_state: int
    first_move: int
    """The numbers of the first state and the first arc: 0 for the main graph, and its sizes for the context graph."""
    entry: int
    """For the context graph: the main graph's state from which phrases begin, or `ANY_STATE`."""


class Beams(NamedTuple):
    beam: float
    max_active: int
    lattice_beam: float
    """With 0, no links are kept."""


class Contexts(NamedTuple):
    """The predictor contexts of a transducer's step, each of which has its own row of joiner scores."""

    rows: np.ndarray
    """For each active hypothesis, its row of scores, or -1 to drop the hypothesis."""
    num_classes: int
    """0 if the model is not a transducer. A frame then has one row."""


NO_CONTEXTS = Contexts(np.empty(0, np.int64), 0)


class Workspace(NamedTuple):
    """The hypotheses of the step under way."""

    hyps: np.ndarray
    """[size, 4]: state, token, bucket in `table`, and whether the hypothesis is on `stack`."""
    scores: np.ndarray
    table: np.ndarray
    """A hash table from (state, token) to a row of `hyps`. It is all -1 between steps."""
    stack: np.ndarray
    """The rows whose epsilon arcs have yet to be followed."""
    moves: np.ndarray
    """[size, 4]: the row in the frontier that a move leaves, the move, and the state and token that it reaches."""
    move_scores: np.ndarray
    histogram: np.ndarray


class Frontier(NamedTuple):
    """The hypotheses of the last finished step. It has as many rows as the workspace."""

    hyps: np.ndarray
    scores: np.ndarray
    active: np.ndarray
    """The rows that survive pruning, the best first."""


class Records(NamedTuple):
    first: np.ndarray
    """Each step's first record, [steps + 1]."""
    back_pointers: np.ndarray
    """Each record's best move and the record that it came from, [records, 2]."""
    scores: np.ndarray
    """Each record's best score. It is filled only for a lattice."""


class Links(NamedTuple):
    first: np.ndarray
    """Each step's first link from the step before, and its first link of an epsilon arc, [steps + 1, 2]."""
    ends: np.ndarray
    """The source record, the target record and the move, [links, 3]."""
    weights: np.ndarray


class Cursor(NamedTuple):
    steps: int
    """The number of finished steps."""
    num_active: int
    beam: float
    """The beam for the next step."""


def new_workspace(size: int) -> Workspace:
    """Return room for `size` hypotheses, which must be a power of two."""
    return Workspace(
        hyps=np.empty((size, 4), np.int32),
        scores=np.empty(size),
        table=np.full(4 * size, -1, np.int32),
        stack=np.empty(size, np.int32),
        moves=np.empty((size, 4), np.int32),
        move_scores=np.empty(size),
        histogram=np.empty(_BINS, np.int64),
    )


@subroutine
def _find_or_add(table: np.ndarray, hyps: np.ndarray, count: int, state: int, token: int) -> int:
    """Return the row of a hypothesis, which is `count` if it is new."""
    mask = np.uint64(len(table) - 1)
    mixed = np.uint64(state) * np.uint64(0x9E3779B97F4A7C15)
    mixed += np.uint64(token) * np.uint64(0xC2B2AE3D27D4EB4F)
    bucket = (mixed >> np.uint64(36)) & mask
    while table[bucket] >= 0:
        row = np.uint32(table[bucket])
        if hyps[row, STATE] == state and hyps[row, _TOKEN] == token:
            return np.int64(row)  # type: ignore[return-value]
        bucket = (bucket + np.uint64(1)) & mask
    table[bucket] = count
    hyps[count, STATE] = state
    hyps[count, _TOKEN] = token
    hyps[count, _BUCKET] = bucket
    hyps[count, _QUEUED] = 0
    return count


@subroutine
def _ahead_of(index: Any, count: int) -> Any:
    return min(index + np.uint64(_AHEAD), np.uint64(count - 1))


@subroutine
def _prefetch_arcs(arcs: PackedFst, state: int) -> None:
    """Most of a search's time would otherwise go to waiting for the arcs, which lie anywhere in a large graph."""
    local_state = np.uint64(state - arcs.first_state)
    if local_state < np.uint64(len(arcs.first_arc)):
        first = arcs.first_arc[local_state]
        prefetch(arcs.input, first)
        prefetch(arcs.cost, first)
        prefetch(arcs.output, first)
        prefetch(arcs.target, first)


@subroutine
def _list_move(
    workspace: Workspace, index: int, old: int, move: int, state: int, token: int, score: float
) -> None:
    at = np.uint64(index)
    workspace.moves[at, 0] = old
    workspace.moves[at, 1] = move
    workspace.moves[at, 2] = state
    workspace.moves[at, 3] = token
    workspace.move_scores[at] = score


@subroutine
def _list_moves(
    frame: np.ndarray,
    best_token_scores: np.ndarray,
    contexts: Contexts,
    arcs: PackedFst,
    cursor: Cursor,
    frontier: Frontier,
    workspace: Workspace,
    count: int,
    cutoff: float,
) -> tuple[int, float]:
    """Append to the `count` moves in `workspace` those of the active hypotheses that pass the cutoff.

    `frame` is [rows, tokens]. Return the new `count`, or -1 if there is no room, and the new `cutoff`. Whether a move
    passes cannot be predicted, so there is no branch on it: each move is written, and counted only if it passes.
    """
    old_hyps = frontier.hyps
    beam = np.inf if arcs.first_state else cursor.beam  # only the main graph sets the cutoff
    classes = contexts.num_classes
    for position in range(np.uint64(cursor.num_active)):
        ahead = np.uint64(frontier.active[_ahead_of(position, cursor.num_active)])
        if frontier.scores[ahead] + best_token_scores[0] + arcs.max_gain > cutoff:
            _prefetch_arcs(arcs, old_hyps[ahead, STATE])
        old = np.uint64(frontier.active[position])
        state = old_hyps[old, STATE]
        # In the context graph's pass, a hypothesis at the main graph's entry state takes the arcs of state 0.
        enters_phrase = state < arcs.first_state
        if enters_phrase and state != arcs.entry and arcs.entry != ANY_STATE:
            continue
        if state - arcs.first_state >= len(arcs.first_arc) - 1:  # a phrase's state, in the main graph's pass
            continue
        local_state = np.uint32(0 if enters_phrase else state - arcs.first_state)
        inside = old_hyps[old, _TOKEN]
        frame_row = np.uint32(0)
        after_blank = 0
        before_token = 0
        if classes:
            if contexts.rows[position] < 0:
                continue
            frame_row = np.uint32(contexts.rows[position])
            after_blank = inside
            before_token = inside % classes * classes
            inside = 0
        score = frontier.scores[old]
        first = 0
        last = 0
        # On most frames no token can pass the cutoff, and then the state's arcs need not be read.
        if score + best_token_scores[frame_row] + arcs.max_gain > cutoff:
            first = arcs.first_arc[local_state]
            last = arcs.first_arc[local_state + np.uint32(1)]
        if count + last - first + 2 > len(workspace.moves):
            return -1, cutoff

        if not enters_phrase:
            value = score + frame[frame_row, np.uint32(inside)]
            _list_move(
                workspace, count, old, STAY if inside else TO_BLANK, state, inside + after_blank, value
            )
            count += value > cutoff
            cutoff = max(cutoff, value - beam)
            value = score + frame[frame_row, 0]
            _list_move(workspace, count, old, TO_BLANK, state, 0, value)
            count += (value > cutoff) & (inside != 0)
            cutoff = max(cutoff, value - beam)
        for arc in range(np.uint64(first), np.uint64(last)):
            token = arcs.input[arc]
            value = score + frame[frame_row, np.uint32(token)]
            if (value + arcs.max_gain <= cutoff) | (token == 0) | (token == inside):
                continue
            starts_word = (arcs.output[arc] > 0) & (arcs.output[arc] < arcs.first_suffix)
            value -= arcs.lm_scale * arcs.cost[arc] + arcs.word_penalty * starts_word
            move = arcs.first_move + np.int64(arc)
            _list_move(workspace, count, old, move, arcs.target[arc], token + before_token, value)
            count += value > cutoff
            cutoff = max(cutoff, value - beam)
    return count, cutoff


@subroutine
def _make_moves(
    num_moves: int,
    arcs: PackedFst,
    lattice_beam: float,
    step: int,
    frontier: Frontier,
    workspace: Workspace,
    records: Records,
    links: Links,
) -> tuple[int, int]:
    """Merge the listed moves into hypotheses. Return the numbers of hypotheses and links."""
    moves = workspace.moves
    scores = workspace.scores
    old_base = records.first[step - 1]
    base = records.first[step]
    num_links = links.first[step, 0]
    count: Any = np.int64(0)
    for index in range(np.uint64(num_moves)):
        old = moves[index, 0]
        move = moves[index, 1]
        prefetch(arcs.first_arc, moves[_ahead_of(index, num_moves), 2])
        if moves[index, 2] < len(arcs.first_arc):  # `_follow_epsilons` looks at each state's first arc
            prefetch(arcs.input, arcs.first_arc[np.uint32(moves[index, 2])])
        value = workspace.move_scores[index]
        row = np.uint64(
            _find_or_add(workspace.table, workspace.hyps, count, moves[index, 2], moves[index, 3])
        )
        record = np.uint64(base) + row
        is_new = row == np.uint64(count)
        if is_new or value > scores[row]:
            count += is_new
            scores[row] = value
            records.back_pointers[record, _MOVE] = move
            records.back_pointers[record, _PARENT] = old_base + old
        if lattice_beam and value >= scores[row] - lattice_beam:
            links.ends[num_links, 0] = old_base + old
            links.ends[num_links, 1] = record
            links.ends[num_links, 2] = move
            links.weights[num_links] = value - frontier.scores[old]
            num_links += 1
    return count, num_links


@subroutine
def _follow_epsilons(
    arcs: PackedFst,
    lattice_beam: float,
    step: int,
    count: int,
    cutoff: float,
    workspace: Workspace,
    records: Records,
    links: Links,
) -> tuple[int, int, int]:
    """Return a status and the numbers of hypotheses and links, after adding what epsilon arcs reach."""
    hyps = workspace.hyps
    scores = workspace.scores
    stack = workspace.stack
    back_pointers = records.back_pointers
    base = records.first[step]
    num_links = links.first[step, 1]

    # Links are made in a second round, when no score can improve any more.
    for is_linking in range(2 if lattice_beam else 1):
        waiting = 0
        for row in range(count):  # no branch depends on the graph here, so that its cache misses overlap
            at = np.uint64(row)
            if hyps[at, STATE] < len(arcs.first_arc) - 1:
                first = np.uint64(min(arcs.first_arc[np.uint32(hyps[at, STATE])], len(arcs.input) - 1))
                may_follow = (scores[at] > cutoff) & (arcs.input[first] == 0)
                hyps[at, _QUEUED] = may_follow
                stack[np.uint64(waiting)] = row
                waiting += may_follow
        while waiting:
            waiting -= 1
            row = stack[waiting]
            hyps[row, _QUEUED] = 0
            state = np.uint32(hyps[row, STATE])
            for arc in range(arcs.first_arc[state], arcs.first_arc[state + np.uint32(1)]):
                if arcs.input[arc]:
                    break
                penalty = arcs.word_penalty if 0 < arcs.output[arc] < arcs.first_suffix else 0.0
                weight = -arcs.lm_scale * arcs.cost[arc] - penalty
                value = scores[row] + weight
                if not value > cutoff:
                    continue
                if count == len(hyps):
                    return NO_ROOM_FOR_HYPS, count, num_links
                reached = _find_or_add(workspace.table, hyps, count, arcs.target[arc], hyps[row, _TOKEN])
                if is_linking:
                    if num_links == len(links.ends):
                        return NO_ROOM_FOR_LINKS, count, num_links
                    links.ends[num_links, 0] = base + row
                    links.ends[num_links, 1] = base + reached
                    links.ends[num_links, 2] = arc
                    links.weights[num_links] = weight
                    num_links += 1
                elif reached == count or value > scores[reached]:
                    count += reached == count
                    scores[reached] = value
                    back_pointers[base + reached, _MOVE] = arc
                    back_pointers[base + reached, _PARENT] = base + row
                    if not hyps[reached, _QUEUED]:
                        hyps[reached, _QUEUED] = 1
                        stack[waiting] = reached
                        waiting += 1
    return DONE, count, num_links


@subroutine
def _prune(
    workspace: Workspace, count: int, num_states: int, beams: Beams, active: np.ndarray
) -> tuple[int, float]:
    """Write the rows of the surviving hypotheses to `active`. Return their number, and the next step's beam.

    The best hypothesis in the main graph, which has `num_states`, comes first, so that the next step's cutoff is
    tight from the start. The threshold for `max_active` is read from a histogram, whose last bin is kept in part.
    """
    beam = beams.beam
    max_active = beams.max_active
    scores = workspace.scores[:count]
    best = 0
    top = lowest = scores[0]
    for row in range(len(scores)):
        lowest = min(lowest, scores[row])
        if scores[row] > top and workspace.hyps[row, STATE] < num_states:
            best = row
            top = scores[row]
    span = min(beam, top - lowest)
    bins_per_unit = (_BINS - 1) / max(span, 1e-9)
    room = max_active - 1
    last_bin = _BINS
    if len(scores) > max_active:
        counts = workspace.histogram
        for score_bin in range(_BINS):
            counts[score_bin] = 0
        for row in range(len(scores)):
            if row != best and top - scores[row] <= span:
                counts[int(max(0.0, top - scores[row]) * bins_per_unit)] += 1
        last_bin = 0
        while last_bin < _BINS and counts[last_bin] <= room:
            room -= counts[last_bin]
            last_bin += 1

    active[0] = best
    num_active = 1
    for row in range(len(scores)):
        if row != best and top - scores[row] <= span:
            score_bin = int(max(0.0, top - scores[row]) * bins_per_unit)
            if score_bin < last_bin or (score_bin == last_bin and room):
                active[num_active] = row
                num_active += 1
                room -= score_bin == last_bin
    if last_bin == _BINS:
        return num_active, beam
    return num_active, min(beam, last_bin / bins_per_unit + _BEAM_MARGIN)


@in_place_kernel
def run_steps(
    frames: np.ndarray,
    best_token_scores: np.ndarray,
    contexts: Contexts,
    first_step: int,
    num_steps: int,
    parts: tuple[PackedFst, PackedFst],
    beams: Beams,
    cursor: Cursor,
    frontier: Frontier,
    workspace: Workspace,
    records: Records,
    links: Links,
) -> tuple[int, Cursor]:
    """Run `num_steps` steps, and return a status and the new cursor. After a NO_ROOM status, pass a new workspace.

    `frames` is [frames, tokens] with blank first, and its first row is read by the step `first_step`. For a
    transducer, all rows belong to that one step. `best_token_scores` is each row's maximum without blank.
    `parts` are the main graph and the context graph, which may be empty.
    """
    arcs = parts[0]
    hyps = workspace.hyps
    scores = workspace.scores
    table = workspace.table
    old_hyps = frontier.hyps
    old_scores = frontier.scores
    record_scores = records.scores
    lattice_beam = beams.lattice_beam
    while cursor.steps < first_step + num_steps:
        step = cursor.steps
        base = records.first[step]
        if base + len(hyps) > len(records.back_pointers):
            return NO_ROOM_FOR_RECORDS, cursor
        count = np.int64(0)  # numba compiles a subroutine once more for a literal
        cutoff = -np.inf
        num_links = links.first[step, 0]
        if step == 0:
            count = _find_or_add(table, hyps, count, np.int32(arcs.start), np.int32(0)) + 1
            scores[0] = 0.0
        else:
            frame = frames[step - first_step :]
            best_scores = best_token_scores[step - first_step :]
            for part in parts:
                if part.first_state and not len(part.target):
                    break
                count, cutoff = _list_moves(
                    frame, best_scores, contexts, part, cursor, frontier, workspace, count, cutoff
                )
                if count <= 0:
                    return NO_ROOM_FOR_HYPS if count else NO_PATH, cursor
            if lattice_beam and num_links + count > len(links.ends):
                return NO_ROOM_FOR_LINKS, cursor
            count, num_links = _make_moves(
                count, arcs, lattice_beam, step, frontier, workspace, records, links
            )
        links.first[step, 1] = num_links
        status, count, num_links = _follow_epsilons(
            arcs, lattice_beam, step, count, cutoff, workspace, records, links
        )
        if status != DONE:
            return status, cursor

        for row in range(np.uint64(count)):
            table[np.uint32(hyps[row, _BUCKET])] = -1
            old_hyps[row, STATE] = hyps[row, STATE]
            old_hyps[row, _TOKEN] = hyps[row, _TOKEN]
            old_scores[row] = scores[row]
        if lattice_beam:
            for offset in range(count):
                record_scores[base + offset] = scores[offset]
        records.first[step + 1] = base + count
        links.first[step + 1, 0] = num_links
        num_active, next_beam = _prune(workspace, count, len(arcs.first_arc) - 1, beams, frontier.active)
        cursor = Cursor(step + 1, num_active, next_beam)
    return DONE, cursor


@kernel
def best_contexts(
    hyps: np.ndarray, scores: np.ndarray, active: np.ndarray, most: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return up to `most` distinct predictor contexts of the best active hypotheses, and `Contexts.rows`."""
    size = 4
    while size < 2 * len(active):
        size *= 2
    table = np.full(size, -1, np.int32)
    distinct = np.empty((len(active), 4), np.int32)
    costs = np.full(len(active), np.inf)
    rows = np.empty(len(active), np.int64)
    count: Any = np.int64(0)
    for position, hyp in enumerate(active):
        row = _find_or_add(table, distinct, count, np.int32(0), hyps[hyp, _TOKEN])
        count += row == count
        costs[row] = min(costs[row], -scores[hyp])
        rows[position] = row
    costs[0] = -np.inf  # keep the main graph's best, even if phrases score more

    contexts = np.empty(min(most, count), np.int64)
    ranks = np.full(count, -1, np.int64)
    for rank, row in enumerate(np.argsort(costs[:count])[:most]):
        contexts[rank] = distinct[row, _TOKEN]
        ranks[row] = rank
    for position, row in enumerate(rows):
        rows[position] = ranks[row]
    return contexts, rows


@kernel
def count_shared_moves(records: Records, best: int, others: np.ndarray) -> int:
    """Return the number of moves in the common prefix of the paths to the record `best` and to the records `others`."""
    # For each record on the best path, the number of that path's moves after it; -1 for other visited records.
    moves_after = {0: 0}
    length = 0
    while best > 0:
        moves_after[best] = length
        best = records.back_pointers[best, _PARENT]
        length += 1
    moves_after[0] = length
    unshared = 0
    for record in others:
        while record not in moves_after:
            moves_after[record] = -1
            record = records.back_pointers[record, _PARENT]
        unshared = max(unshared, moves_after[record])
    return length - unshared


@kernel
def trace_back(records: Records, step: int, record: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the moves of the best path to a `record` of `step`, and the frame of each; -1 before the first."""
    length = 0
    earlier = record
    while earlier > 0:
        earlier = records.back_pointers[earlier, _PARENT]
        length += 1
    moves = np.empty(length, np.int64)
    frames = np.empty(length, np.int64)
    for position in range(length - 1, -1, -1):
        while record < records.first[step]:
            step -= 1
        moves[position] = records.back_pointers[record, _MOVE]
        frames[position] = step - 1
        record = records.back_pointers[record, _PARENT]
    return moves, frames
