"""The exercises of lesson 06."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from rltutor.envs.tictactoe import EMPTY, Board, after, legal_moves, payout, score, to_move
from rltutor.losses.masking import mask_logits
from rltutor.teaching.exercise import Exercise, Mistake, expect
from rltutor.teaching.tictactoe import best_moves, losing_lines, positions

Answer = Callable[..., Any]


def affordable(purse: int) -> np.ndarray:
    """The mask over the bids 0 to 99, for a bidder who has `purse` coins."""
    return (np.arange(100) <= purse).astype(np.int8)


def _test_affordable(answer: Answer) -> None:
    bids = np.arange(100)
    for purse in (30, 0, 99):
        mistakes = {
            "You return the legal bids themselves. A mask has an entry for every bid, legal or not.": bids[
                : purse + 1
            ],
            "Your mask stops at the purse. It needs 100 entries: pad it with zeros.": np.ones(purse + 1),
            "Your mask is upside down: 1 means legal.": bids > purse,
            "A bidder may spend its last coin. With `<`, an empty purse has no legal bid at all.": bids
            < purse,
            "A bid of 0 must stay legal, or an empty purse has no legal bid at all.": (bids > 0)
            & (bids <= purse),
            "These are probabilities. A mask holds only 0 and 1.": (bids <= purse) / (purse + 1),
        }
        mask = answer(purse)
        expect(mask, affordable(purse), mistakes=mistakes, case=f"For a purse of {purse}")
        if not isinstance(mask, np.ndarray):
            raise Mistake("The entries are right. Return them as a NumPy array, which RLlib can batch.")


def _test_mask_logits(answer: Answer) -> None:
    logits = torch.tensor([[1.0, 2.0, -1.0, 0.5], [-3.0, 0.0, -2.0, 4.0]])
    mask = torch.tensor([[1.0, 0.0, 1.0, 1.0], [1.0, 0.0, 1.0, 0.0]])
    want = mask_logits(logits, mask).softmax(-1)
    given = logits.clone()
    got = answer(given, mask.clone())
    if not isinstance(got, torch.Tensor) or got.shape != logits.shape:
        raise Mistake("Return a tensor with the shape of `logits`.")
    if not torch.equal(given, logits):
        raise Mistake("You change `logits` in place. Return a new tensor.")
    if not got.isfinite().all():
        raise Mistake(
            "Your result holds an infinity or a NaN, and 0 times infinity is NaN. Use a finite number."
        )
    if torch.allclose(got, want):
        raise Mistake("You return probabilities. Return logits: RLlib applies the softmax.")
    mistakes = {
        "Your illegal logits are about 0, and a logit of 0 is still likely.": (logits * mask).softmax(-1),
        "Adding the mask only makes the legal actions a little likelier.": (logits + mask).softmax(-1),
        "Multiplying by a large negative number raises a negative logit. Replace it instead.": torch.where(
            mask > 0, logits, -1e9 * logits
        ).softmax(-1),
        "You mask the legal actions: 1 means legal.": mask_logits(logits, 1 - mask).softmax(-1),
    }
    expect(got.softmax(-1), want, mistakes=mistakes, case="After a softmax")
    if answer(torch.tensor([[-500.0, 500.0]]), torch.tensor([[1.0, 0.0]])).softmax(-1)[0, 1] > 0:
        raise Mistake("An illegal action can still win where the legal logits are low. Push it further down.")
    if answer(torch.tensor([[-1.0, -2.0]]), torch.tensor([[1.0, 0.0]])).softmax(-1)[0, 1] > 0:
        raise Mistake("An illegal action keeps a small probability. It must be exactly 0: go much lower.")
    windows, masks = torch.stack([logits, -2 * logits]), torch.stack([mask, mask.flip(0)])
    want = mask_logits(windows, masks).softmax(-1)
    expect(answer(windows, masks).softmax(-1), want, case="For `[batch, time, actions]`, after a softmax")
    padded = answer(torch.ones(2, 3, 4, requires_grad=True), torch.zeros(2, 3, 4))
    if not padded.log_softmax(-1).isfinite().all():
        raise Mistake("A row of padding, whose mask is all 0, must stay finite too.")
    if not padded.requires_grad:
        raise Mistake("No gradient flows through your result. Stay in torch, and do not detach.")


def _test_payout(answer: Answer) -> None:
    def paid(board: Board, mover: str) -> list[float]:
        rewards = answer(board, mover)
        if not isinstance(rewards, dict) or not set(rewards) <= {"x", "o"}:
            raise Mistake("Return a dict with the keys 'x' and 'o'.")
        return [rewards.get(side, 0.0) for side in "xo"]

    unpaid = "The bug is still there. Try your function on a finished game."
    mistakes = {
        unpaid: [1, 0],
        "You pay both sides the winner's reward.": [1, 1],
        "You pay the loser and charge the winner.": [-1, 1],
    }
    expect(paid("xxxoo....", "x"), [1, -1], mistakes=mistakes, case="When X wins, as [x, o]")
    fixed = "You pay X as the winner even when O has won."
    expect(
        paid("oooxx.x..", "o"),
        [-1, 1],
        mistakes={unpaid: [0, 1], fixed: [1, -1]},
        case="When O wins, as [x, o]",
    )
    expect(
        paid("xoxoxooxx", "x"),
        [1, -1],
        mistakes={"A full board is not always a draw: the ninth move can win.": [0, 0]},
        case="When X wins with the last free cell, as [x, o]",
    )
    for board, mover in (("x........", "x"), ("xo.......", "o"), ("xoxxoooxx", "x")):
        if paid(board, mover) != [0, 0]:
            raise Mistake("A draw, and a game that is not over, must pay 0 to both sides.")


def _test_losing_lines(answer: Answer) -> None:
    one_hot = np.eye(9)
    for side in "ox":
        # Likeliest is the last free cell; the others keep some probability, to catch a search of them all.
        careless = {b: 0.01 + one_hot[legal_moves(b)[-1]] for b in positions(side)}
        try:
            lines = answer(careless, side)
        except KeyError:
            raise Mistake(
                "`table` has only the boards on which `side` moves. The opponent tries every move."
            ) from None
        if not isinstance(lines, list):
            raise Mistake("Return a list of tuples of moves.")
        want = sorted(losing_lines(careless, side))
        if lines and sorted(tuple(line[::-1]) for line in lines) == want:
            raise Mistake("Your lines are backwards. Put each move in front of the rest of its line.")
        theirs = [line[side == "x" :: 2] for line in want]
        if sorted(map(tuple, lines)) == sorted(theirs):
            raise Mistake("Your lines hold only the opponent's moves. Include `side`'s too.")
        for line in lines:
            _replay(line, careless, side)
        if not lines:
            raise Mistake(
                "You find no line against a careless player. A lost board gives `[()]`: one empty line."
            )
        if sorted(map(tuple, lines)) != want:
            raise Mistake(
                "Your lines do lose, but some are missing or repeated. Try every move of the opponent's."
            )
        if answer({b: one_hot[best_moves(b)[0]] for b in positions(side)}, side):
            raise Mistake("You find a line that beats perfect play. Count only games that `side` loses.")
        begun = "x...o...."
        if sorted(map(tuple, answer(careless, side, begun))) != sorted(losing_lines(careless, side, begun)):
            raise Mistake(
                "Your lines are right only from the empty board. Start at `board`, and list the moves "
                "from there on."
            )


def _replay(line: tuple[int, ...], table: dict[Board, np.ndarray], side: str) -> None:
    board = EMPTY
    for move in line:
        if move not in legal_moves(board):
            raise Mistake(f"{line} is not a legal game. A line holds the moves of both sides, in order.")
        if to_move(board) == side and move != table[board].argmax():
            raise Mistake(
                "In one of your lines `side` strays from its likeliest move. Only the opponent branches."
            )
        board = after(board, move)
    if score(board, side) >= 0:
        raise Mistake(
            f"`side` does not lose the game {line}. Keep a line only if `score(board, side)` is -1."
        )


bid_mask = Exercise(
    affordable,
    _test_affordable,
    [
        "`np.arange(100)` is every bid. Compare it with `purse`.",
        "With a purse of 0, exactly one bid is legal.",
    ],
)
masking = Exercise(
    mask_logits,
    _test_mask_logits,
    [
        "The softmax exponentiates. What must a logit be for its exponential to be 0 in floating point?",
        "`logits.masked_fill(condition, value)` returns a new tensor. Try -1e9 where `mask == 0`.",
    ],
)
fair_pay = Exercise(
    payout,
    _test_payout,
    [
        "Play a lost game in your head as O, and add up O's rewards. Then do the same for a drawn game.",
        "A game is always lost on the other side's move.",
        "Only the mover is paid, so the loser gets 0, as for a draw, and has no reason to block.",
    ],
)
every_line = Exercise(
    losing_lines,
    _test_losing_lines,
    [
        "Start with a finished game. Its one line is the empty one, which counts only if `side` lost.",
        "On `side`'s turn try one move, `int(table[board].argmax())`. On the other's, try them all.",
        "For each move, recurse on `after(board, move)`, and put the move in front of each line you get.",
    ],
)
