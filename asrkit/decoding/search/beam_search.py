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

from typing import NamedTuple

import numpy as np

from asrkit.core.kernels import inline, kernel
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
    )


@inline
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


@kernel
def _read_frame(
    frame: np.ndarray,
    contexts: Contexts,
    arcs: PackedFst,
    lattice_beam: float,
    cursor: Cursor,
    frontier: Frontier,
    workspace: Workspace,
    records: Records,
    links: Links,
    count: int,
    cutoff: float,
    num_links: int,
) -> tuple[int, int, float, int]:
    """Extend the active hypotheses of `frontier` by `frame`, [rows, tokens], into `workspace`.

    Return a status, and the new values of `count` (the hypotheses in `workspace`), `cutoff` and `num_links`.
    """
    old_hyps = frontier.hyps
    hyps = workspace.hyps
    scores = workspace.scores
    back_pointers = records.back_pointers
    old_base = records.first[cursor.steps - 1]
    base = records.first[cursor.steps]
    beam = cursor.beam

    best_token_scores = np.array([frame[row, 1:].max() for row in range(len(frame))])
    classes = contexts.num_classes
    for position, old in enumerate(frontier.active[: cursor.num_active]):
        state = old_hyps[old, STATE]
        # In the context graph's pass, a hypothesis at the main graph's entry state takes the arcs of state 0.
        enters_phrase = state < arcs.first_state
        if enters_phrase and state != arcs.entry and arcs.entry != ANY_STATE:
            continue
        if (
            state - arcs.first_state >= len(arcs.first_arc) - 1
        ):  # in the main graph's pass, skip phrase states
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
        max_moves = last - first + 2
        if count + max_moves > len(hyps):
            return NO_ROOM_FOR_HYPS, count, cutoff, num_links
        if lattice_beam and num_links + max_moves > len(links.ends):
            return NO_ROOM_FOR_LINKS, count, cutoff, num_links

        # The indices first − 2 and first − 1 stand for the moves STAY and TO_BLANK.
        before_arcs = 0 if enters_phrase else STAY if inside else TO_BLANK
        for arc in range(first + before_arcs, last):
            if arc < first:
                move = arc - first
                next_state = np.int32(state)
                token = inside if move == STAY else 0
                value = score + frame[frame_row, np.uint32(token)]
                token += after_blank
            else:
                at = np.uint64(arc)
                token = arcs.input[at]
                value = score + frame[frame_row, np.uint32(token)]
                if value + arcs.max_gain <= cutoff or token == 0 or token == inside:
                    continue
                move = arcs.first_move + arc
                token += before_token
                next_state = arcs.target[at]
                penalty = arcs.word_penalty if 0 < arcs.output[at] < arcs.first_suffix else 0.0
                value -= arcs.lm_scale * arcs.cost[at] + penalty
            if not value > cutoff:
                continue
            row = np.uint64(_find_or_add(workspace.table, hyps, count, next_state, token))
            record = np.uint64(base) + row
            is_new = row == np.uint64(count)
            if is_new or value > scores[row]:
                count += is_new
                scores[row] = value
                if not arcs.first_state:  # only the main graph sets the cutoff
                    cutoff = max(cutoff, value - beam)
                back_pointers[record, _MOVE] = move
                back_pointers[record, _PARENT] = old_base + old
            if lattice_beam and value >= scores[row] - lattice_beam:
                links.ends[num_links, 0] = old_base + old
                links.ends[num_links, 1] = record
                links.ends[num_links, 2] = move
                links.weights[num_links] = value - score
                num_links += 1
    return DONE, count, cutoff, num_links


@kernel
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
        for row in range(count):
            if scores[row] > cutoff and hyps[row, STATE] < len(arcs.first_arc) - 1:
                hyps[row, _QUEUED] = 1
                stack[waiting] = row
                waiting += 1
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


@kernel
def _prune(
    scores: np.ndarray, hyps: np.ndarray, num_states: int, beams: Beams, active: np.ndarray
) -> tuple[int, float]:
    """Write the rows of the surviving hypotheses to `active`. Return their number, and the next step's beam.

    The best hypothesis in the main graph, which has `num_states`, comes first, so that the next step's cutoff is
    tight from the start. The threshold for `max_active` is read from a histogram, whose last bin is kept in part.
    """
    beam = beams.beam
    max_active = beams.max_active
    best = 0
    for row in range(len(scores)):
        if scores[row] > scores[best] and hyps[row, STATE] < num_states:
            best = row
    top = scores[best]
    span = min(beam, top - scores.min())
    bins_per_unit = (_BINS - 1) / max(span, 1e-9)
    room = max_active - 1
    last_bin = _BINS
    if len(scores) > max_active:
        counts = np.zeros(_BINS, np.int64)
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


@kernel
def run_steps(
    frames: np.ndarray,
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
    transducer, all rows belong to that one step. `parts` are the main graph and the context graph, which may be empty.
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
        count = 0
        cutoff = -np.inf
        num_links = links.first[step, 0]
        if step == 0:
            count = _find_or_add(table, hyps, 0, arcs.start, 0) + 1
            scores[0] = 0.0
        else:
            frame = frames if contexts.num_classes else frames[step - first_step : step - first_step + 1]
            for part in parts:
                if part.first_state and not len(part.target):
                    break
                status, count, cutoff, num_links = _read_frame(
                    frame,
                    contexts,
                    part,
                    lattice_beam,
                    cursor,
                    frontier,
                    workspace,
                    records,
                    links,
                    count,
                    cutoff,
                    num_links,
                )
                if status != DONE:
                    return status, cursor
                if count == 0:
                    return NO_PATH, cursor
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
        num_active, next_beam = _prune(scores[:count], hyps, len(arcs.first_arc) - 1, beams, frontier.active)
        cursor = Cursor(step + 1, num_active, next_beam)
    return DONE, cursor


@kernel
def best_contexts(frontier: Frontier, num_active: int, most: int) -> tuple[np.ndarray, np.ndarray]:
    """Return up to `most` distinct predictor contexts of the best active hypotheses, and `Contexts.rows`."""
    active = frontier.active[:num_active]
    contexts = np.empty(min(most, num_active), np.int64)
    rows = np.full(num_active, -1)
    contexts[0] = frontier.hyps[active[0], _TOKEN]  # keep the main graph's best, even if phrases score more
    count = 1
    for position in np.argsort(-frontier.scores[active]):
        context = frontier.hyps[active[position], _TOKEN]
        row = 0
        while row < count and contexts[row] != context:
            row += 1
        if row < most:
            contexts[row] = context
            count = max(count, row + 1)
            rows[position] = row
    return contexts[:count], rows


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
