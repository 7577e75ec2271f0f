import pytest

from rltutor.envs.tictactoe import TicTacToe, observe


def played(moves):
    env = TicTacToe()
    env.reset()
    for move in moves:
        env.step(move)
    return env


@pytest.mark.parametrize(
    "moves, rewards",
    [([0, 3, 1, 4, 2], (1, -1)), ([0, 2, 1, 4, 8, 6], (-1, 1)), ([0, 1, 2, 4, 3, 5, 7, 6, 8], (0, 0))],
)
def test_both_sides_are_paid_when_the_game_ends(moves, rewards):
    assert not any(played(moves[:-1]).terminations.values())
    env = played(moves)
    assert (env.rewards["x"], env.rewards["o"]) == rewards
    assert all(env.terminations.values()) and env.illegal_actions == 0
    assert not env.observe("x")["action_mask"].any()


def test_a_taken_cell_loses_and_is_counted():
    env = played([4, 4])
    assert env.rewards == {"x": 1, "o": -1} and all(env.terminations.values()) and env.illegal_actions == 1


def test_a_side_sees_its_own_marks_first():
    seen = observe("x...o...x", "o")
    assert [plane.ravel().nonzero()[0].tolist() for plane in seen["observation"][:2]] == [[4], [0, 8]]
    assert seen["action_mask"].tolist() == [0, 1, 1, 1, 0, 1, 1, 1, 0]


def test_a_reward_is_reported_once():
    env, seen = TicTacToe(payout=lambda board, mover: {"x": 1.0, "o": 10.0}), {"x": 0, "o": 0}
    env.reset()
    for move in [0, 3, 1, 4, 2, None, None]:
        seen[env.agent_selection] += env.last()[1]
        env.step(move)
    assert seen == {"x": 5, "o": 50}
