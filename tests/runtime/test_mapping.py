import functools
import random
import threading

import numpy as np
import pytest
import torch

from rltutor.runtime.mapping import policies_by_agent

RNG, LOCK = np.random.default_rng(), threading.Lock()


def draw():
    with LOCK:
        return RNG.integers(2)


def in_turn():
    count = 0

    def mapping(agent, episode):
        nonlocal count
        count += 1
        return count % 7 % 2

    return mapping


class League:
    def __init__(self):
        self.rng = random.Random(0)

    def pick(self, agent, episode):
        return self.rng.randrange(2)


MAPPINGS = {
    "random": lambda: lambda agent, episode: random.randrange(2),
    "numpy": lambda: lambda agent, episode: np.random.randint(2),
    "torch": lambda: lambda agent, episode: int(torch.randint(2, ())),
    "a global generator, through a helper": lambda: lambda agent, episode: draw(),
    "a default": lambda: lambda agent, episode, rng=random.Random(0): rng.randrange(2),  # noqa: B008
    "a counter": in_turn,
    "a method": lambda: League().pick,
    "a partial": lambda: functools.partial(League.pick, League()),
}


@pytest.mark.parametrize("make", MAPPINGS.values(), ids=MAPPINGS)
def test_asking_a_mapping_does_not_change_its_next_answers(make):
    runs = []
    for asked in (False, True):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        RNG.bit_generator.state = np.random.default_rng(0).bit_generator.state
        mapping = make()
        if asked:
            assert policies_by_agent(mapping, ["o"]) == {"o": {0, 1}}
        runs.append([mapping("o", None) for _ in range(40)])
    assert runs[0] == runs[1]
