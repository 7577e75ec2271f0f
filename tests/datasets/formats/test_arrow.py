"""No reader runs the code of an Arrow extension type."""

import json
import os
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from ray.data.extensions import ArrowTensorArray

from rltutor import InputError
from rltutor.cli import main
from rltutor.datasets.formats import native, seals

PICKLED = {"ARROW:extension:name": "ray.data.arrow_pickled_object", "ARROW:extension:metadata": ""}


def write_parquet(table, path):
    pq.write_table(table, path)


def write_journal(table, path):
    with pa.ipc.new_stream(path, table.schema) as stream:
        stream.write_table(table)


@pytest.fixture
def table(data):
    """In version 1, which anyone can write: it has no seals."""
    header = json.loads(native.header(data)[b"rltutor"]) | {"version": 1}
    return native.to_table(data, 0).replace_schema_metadata({"rltutor": json.dumps(header)})


@pytest.mark.parametrize("write", [write_parquet, write_journal])
@pytest.mark.parametrize("nested", [False, True])
def test_a_registered_type_is_not_deserialised(
    table, data, tmp_path, load, assert_same, tripwire, write, nested
):
    inner = tripwire.mark(pa.field("item", pa.float32()))
    obs = pa.field("obs", pa.list_(inner, 2)) if nested else tripwire.mark(table.field("obs"))
    table = pa.Table.from_arrays(table.columns, schema=table.schema.set(2, obs))
    extra = pa.field("extra", pa.struct([inner]))
    write(table.append_column(extra, pa.array([{"item": 0}] * 9, extra.type)), tmp_path / "a")
    assert_same(load(tmp_path / "a")[0], data)
    assert main(["inspect", str(tmp_path / "a")]) == 0
    with pytest.raises(InputError, match="not replaced"):
        data.save(tmp_path / "a")
    assert not tripwire.calls
    (pq.read_schema if write is write_parquet else pa.ipc.open_stream)(tmp_path / "a")
    assert tripwire.calls


@pytest.mark.parametrize("write", [write_parquet, write_journal])
@pytest.mark.parametrize("column", ["eps_id", "obs", "item"])
@pytest.mark.parametrize("nested", [False, True])
def test_rays_pickled_objects_are_not_unpickled(table, tmp_path, load, write, column, nested):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    field, cell = pa.field(column, pa.large_binary(), metadata=PICKLED), pickle.dumps(MakesFolder())
    if nested:
        field, cell = pa.field(column, pa.list_(field)), [cell]
    table = table.select([]) if column == "item" else table.drop_columns(column)
    write(table.append_column(field, pa.array([cell] * 9, field.type)), tmp_path / "a")
    if column == "eps_id" and not nested:
        assert len(load(tmp_path / "a")[0]) == 3  # The bytes serve as an id.
    else:
        with pytest.raises(InputError):
            load(tmp_path / "a")
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("wrap", [ArrowTensorArray.from_numpy, pa.FixedShapeTensorArray.from_numpy_ndarray])
def test_tensor_columns_keep_their_shape(tmp_path, load, wrap):
    frames = np.arange(18, dtype=np.float32).reshape(3, 2, 3)
    pq.write_table(pa.table({"obs": wrap(frames), "action": [0, 1, 0], "reward": [1, 2, 3]}), tmp_path / "a")
    (episode,), _ = load(tmp_path / "a")
    np.testing.assert_array_equal(episode.observations[:-1], frames, strict=True)


def test_a_provenance_may_speak_of_arrows_keys_and_of_seals(data, tmp_path, load):
    seal = seals.BLANK.replace("0", "1")
    data.provenance["note"] = f"ARROW:schema ARROW:extension:name {seals.KEY} {seal}"
    data.save(tmp_path / "a")
    pq.write_table(pq.read_table(tmp_path / "a"), tmp_path / "copy")
    assert load(tmp_path / "a")[0].provenance == load(tmp_path / "copy")[0].provenance == data.provenance
