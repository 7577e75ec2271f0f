from pathlib import Path

import numpy as np
import pytest
import torch

from rltutor.envs.tictactoe import EMPTY, after, legal_moves, score, to_move
from rltutor.teaching import load_study
from rltutor.teaching.exercise import NOT_STARTED
from rltutor.teaching.exercises import masked_marl as ex

BIDS = np.arange(100)


def search(lost=lambda result: result < 0, leaf=((),), branch=None, join=lambda move, rest: (move, *rest)):
    def lines(table, side, board=EMPTY):
        moves = legal_moves(board)
        if not moves:
            return list(leaf) if lost(score(board, side)) else []
        own = to_move(board) == side
        moves = branch(moves, own, table.get(board)) if branch else [table[board].argmax()] if own else moves
        return [join(move, rest) for move in moves for rest in lines(table, side, after(board, int(move)))]

    return lines


@pytest.mark.parametrize("exercise", [ex.bid_mask, ex.masking, ex.fair_pay, ex.every_line])
def test_the_reference_passes_and_a_stub_does_not(exercise):
    def stub(*args):
        raise NotImplementedError

    assert exercise.verdict(exercise.reference) is None and exercise.verdict(stub) == NOT_STARTED


@pytest.mark.parametrize(
    "exercise, answer",
    [
        (ex.bid_mask, lambda purse: purse >= BIDS),
        (ex.masking, lambda z, m: z + (m - 1) * 1e8),
        (ex.masking, lambda z, m: torch.where(m > 0, z, torch.finfo(z.dtype).min)),
        (ex.bid_mask, lambda purse: np.float32([1] * (purse + 1) + [0] * (99 - purse))),
        (ex.masking, lambda z, m: z * m - 1e9 * (1 - m)),
        (ex.masking, lambda z, m: z + m.log().clamp(min=-1e30)),
        (ex.masking, lambda z, m: torch.where(m > 0, z, z.min().detach() - 1000)),
        (ex.fair_pay, lambda board, mover: {s: score(board, s) for s in "ox"}),
        (ex.fair_pay, lambda board, mover: {s: score(board, s) for s in "ox" if score(board, s)}),
        (ex.every_line, search(join=lambda move, rest: [move, *rest])),
    ],
)
def test_other_right_answers_pass(exercise, answer):
    assert exercise.verdict(answer) is None


@pytest.mark.parametrize(
    "exercise, answer, message",
    [
        (ex.bid_mask, lambda purse: BIDS[: purse + 1], "bids themselves"),
        (ex.bid_mask, lambda purse: np.ones(purse + 1), "pad it"),
        (ex.every_line, lambda table, side: table[EMPTY], "only the boards"),
        (ex.bid_mask, lambda purse: purse < BIDS, "upside down"),
        (ex.bid_mask, lambda purse: purse > BIDS, "last coin"),
        (ex.bid_mask, lambda purse: (BIDS > 0) & (purse >= BIDS), "bid of 0"),
        (ex.bid_mask, lambda purse: (purse >= BIDS) / (purse + 1), "probabilities"),
        (ex.bid_mask, lambda purse: [bid <= purse for bid in range(100)], "NumPy array"),
        (ex.masking, lambda z, m: z * m, "about 0"),
        (ex.masking, lambda z, m: z.masked_fill(m == 0, 1e-9), "about 0"),
        (ex.masking, lambda z, m: z.masked_fill(m == 0, -1e9).log_softmax(1), "batch, time, actions"),
        (
            ex.every_line,
            lambda t, side: [x[side == "x" :: 2] for x in search()(t, side)],
            "the opponent's moves",
        ),
        (ex.masking, lambda z, m: z + m.log(), "infinity"),
        (ex.masking, lambda z, m: z.masked_fill_(m == 0, -1e9), "in place"),
        (ex.masking, lambda z, m: z.masked_fill(m == 1, -1e9), "mask the legal"),
        (ex.masking, lambda z, m: z.masked_fill(m == 0, -1e9).softmax(-1), "Return logits"),
        (ex.masking, lambda z, m: z - 100 * (1 - m), "further down"),
        (ex.masking, lambda z, m: z.masked_fill(m == 0, -1e9) + 0 / m.sum(-1, True), "padding"),
        (ex.masking, lambda z, m: z.detach().masked_fill(m == 0, -1e9), "No gradient"),
        (ex.masking, lambda z, m: z[m > 0], "shape"),
        (ex.masking, lambda z, m: z + m, "Adding the mask"),
        (ex.masking, lambda z, m: z * (m - 1e9 * (1 - m)), "raises a negative logit"),
        (ex.masking, lambda z, m: z + (m + 1e-10).log(), "further down"),
        (ex.masking, lambda z, m: z.masked_fill(m == 0, -100), "further down"),
        (ex.masking, lambda z, m: torch.where(m > 0, z, 2 * z.min() - 20), "exactly 0"),
        (ex.fair_pay, lambda b, mover: dict.fromkeys("xo", score(b, mover)), "both sides the winner's"),
        (ex.fair_pay, lambda b, mover: {s: -score(b, s) for s in "xo"}, "charge the winner"),
        (ex.fair_pay, lambda b, mover: {s: score(b, s) * ("." in b) for s in "xo"}, "ninth move"),
        (ex.fair_pay, lambda board, mover: {"x": 0, "o": 0, mover: score(board, mover)}, "still there"),
        (ex.fair_pay, lambda b, mover: {"x": score(b, mover), "o": -score(b, mover)}, "even when O has won"),
        (ex.fair_pay, lambda b, mover: {s: score(b, s) or 0.5 for s in "xo"}, "must pay 0"),
        (ex.fair_pay, lambda board, mover: score(board, mover), "Return a dict"),
        (ex.every_line, search(leaf=()), "one empty line"),
        (ex.every_line, search(lost=lambda result: result <= 0), "does not lose"),
        (ex.every_line, search(join=lambda move, rest: (*rest, move)), "in front of"),
        (ex.every_line, search(branch=lambda moves, own, p: moves[:2]), "strays"),
        (ex.every_line, search(branch=lambda moves, own, p: [p.argmax()] if own else moves[:2]), "missing"),
        (ex.every_line, lambda table, side: 3, "Return a list"),
        (ex.every_line, lambda table, side, board=EMPTY: search()(table, side), "Start at `board`"),
    ],
)
def test_each_mistake_is_named(exercise, answer, message):
    assert message in exercise.verdict(answer)


@pytest.mark.parametrize("name, weight", [("self_play", 0.25), ("self_play_entropy", 0.01)])
def test_the_entropy_table_quotes_its_studies(name, weight):
    last = load_study(name).query("steps <= 60_000").groupby("seed").last()
    lines = last["x/losing_lines"] + last["o/losing_lines"]
    row = f"| {weight} | {len(lines)} | {lines.min()} to {lines.max()} |"
    assert row in (Path(__file__).parents[2] / "notebooks/06_masked_marl.ipynb").read_text(encoding="utf-8")
