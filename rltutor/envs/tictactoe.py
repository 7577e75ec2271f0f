"""Tic-tac-toe: the rules as pure functions, and a turn-based PettingZoo env built on them."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv

# Nine characters, row by row: "x", "o", or "." for a free cell. A move is the index of a cell.
Board = str
EMPTY: Board = "." * 9
SIDES = ("x", "o")
LINES = ((0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6))


def to_move(board: Board) -> str:
    """Whose turn it is. X starts."""
    return "x" if board.count(".") % 2 else "o"


@cache
def winner(board: Board) -> str | None:
    """The side with three in a row, if there is one."""
    return next((board[a] for a, b, c in LINES if board[a] == board[b] == board[c] != "."), None)


@cache
def legal_moves(board: Board) -> tuple[int, ...]:
    """The free cells, or none once the game is over."""
    return () if winner(board) else tuple(cell for cell, mark in enumerate(board) if mark == ".")


@cache
def after(board: Board, move: int) -> Board:
    """The board once the side to move has taken the cell `move`."""
    return board[:move] + to_move(board) + board[move + 1 :]


def score(board: Board, side: str) -> int:
    """+1 if `side` has won, -1 if it has lost, and otherwise 0."""
    won = winner(board)
    return 0 if won is None else 1 if won == side else -1


def payout(board: Board, mover: str) -> dict[str, float]:
    """Each side's reward for the move of `mover`'s that led to `board`."""
    return {side: float(score(board, side)) for side in SIDES}


def observe(board: Board, side: str) -> dict[str, np.ndarray]:
    """What `side` sees: three 3x3 planes (its own marks, the other's, free cells) and the mask."""
    marks = (side, "o" if side == "x" else "x", ".")
    planes = np.array([[cell == mark for cell in board] for mark in marks], np.int8)
    mask = planes[2].copy() if legal_moves(board) else np.zeros(9, np.int8)
    return {"observation": planes.reshape(3, 3, 3), "action_mask": mask}


class TicTacToe(AECEnv):
    """Agents "x" and "o" take turns. The winner gets +1 and the loser -1, when the game ends.

    A move to a taken cell loses at once, and is counted in `illegal_actions`.
    """

    metadata = {"name": "rltutor_tictactoe_v0", "render_modes": []}

    def __init__(self, *, payout: Callable[[Board, str], dict[str, float]] = payout) -> None:
        super().__init__()
        self.payout = payout
        self.possible_agents = list(SIDES)
        view = {"observation": spaces.Box(0, 1, (3, 3, 3), np.int8), "action_mask": spaces.MultiBinary(9)}
        self.observation_spaces = {side: spaces.Dict(view) for side in SIDES}
        self.action_spaces: dict[str, spaces.Space] = {side: spaces.Discrete(9) for side in SIDES}
        self.illegal_actions = 0

    def observation_space(self, agent: str) -> spaces.Space:
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> spaces.Space:
        return self.action_spaces[agent]

    def observe(self, agent: str) -> dict[str, np.ndarray]:
        return observe(self.board, agent)

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> None:
        self.board = EMPTY
        self.agents = list(SIDES)
        self.agent_selection = "x"
        self.rewards = dict.fromkeys(SIDES, 0.0)
        self._cumulative_rewards = dict.fromkeys(SIDES, 0.0)
        self.terminations = dict.fromkeys(SIDES, False)
        self.truncations = dict.fromkeys(SIDES, False)
        self.infos: dict[str, dict] = {side: {} for side in SIDES}

    def step(self, action: int | None) -> None:
        mover = self.agent_selection
        if self.terminations[mover]:
            self._was_dead_step(action)
            return
        self._cumulative_rewards[mover] = 0.0  # `last()` has shown it these.
        waiting = self.agent_selection = "o" if mover == "x" else "x"
        if action is not None and action in legal_moves(self.board):
            self.board = after(self.board, int(action))
            self.rewards = dict.fromkeys(SIDES, 0.0) | self.payout(self.board, mover)
            over = not legal_moves(self.board)
        else:
            self.illegal_actions += 1
            self.rewards, over = {mover: -1.0, waiting: 1.0}, True
        self.terminations = dict.fromkeys(SIDES, over)
        self._accumulate_rewards()
