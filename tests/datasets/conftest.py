import warnings

import numpy as np
import pyarrow as pa
import pytest
from gymnasium import spaces

from rltutor import Dataset, Episode, load_dataset


@pytest.fixture
def data():
    """Three episodes: terminated, truncated, and terminated without probabilities."""

    def episode(first, steps, logp=True, **ending):
        observations = first + np.arange(2 * steps + 2, dtype=np.float32).reshape(-1, 2) / 4
        logp = np.log(np.linspace(0.25, 0.75, steps)) if logp else None
        return Episode(observations, np.arange(steps) % 3, first + np.arange(steps) / 2, logp, **ending)

    episodes = [
        episode(0, 3, terminated=True),
        episode(10, 4, truncated=True),
        episode(20, 2, False, terminated=True),
    ]
    return Dataset(episodes, spaces.Box(-50, 50, (2,)), spaces.Discrete(3), provenance={"policy": "by hand"})


@pytest.fixture(scope="session")
def assert_same():
    def check(got, want):
        assert [(len(e), e.terminated, e.truncated) for e in got] == [
            (len(e), e.terminated, e.truncated) for e in want
        ]
        for a, b in zip(got, want, strict=True):
            np.testing.assert_array_equal(a.observations, b.observations)
            np.testing.assert_array_equal(a.actions, b.actions)
            np.testing.assert_array_equal(a.rewards, b.rewards)
            assert (a.action_logp is None) == (b.action_logp is None)
            if a.action_logp is not None:
                np.testing.assert_allclose(a.action_logp, b.action_logp)

    return check


@pytest.fixture(scope="session")
def load():
    """`load_dataset`, returning also the text of its warning. There must be no more than one."""

    def call(path, **options):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            data = load_dataset(path, **options)
        assert len(caught) <= 1
        return data, "".join(str(warning.message) for warning in caught)

    return call


@pytest.fixture
def tripwire():
    """A registered Arrow extension type that counts how often it is deserialised."""

    class Tripwire(pa.ExtensionType):
        calls = 0

        def __init__(self, storage):
            super().__init__(storage, "test.tripwire")

        def __arrow_ext_serialize__(self):
            return b""

        @classmethod
        def __arrow_ext_deserialize__(cls, storage, _):
            cls.calls += 1
            return cls(storage)

        @staticmethod
        def mark(field):
            return field.with_metadata({"ARROW:extension:name": "test.tripwire"})

    pa.register_extension_type(Tripwire(pa.int8()))
    yield Tripwire
    pa.unregister_extension_type("test.tripwire")
