"""JSON records, one a line or in a list. Each is a step, or a batch as RLlib's old `JsonWriter` wrote it."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rltutor.datasets import limits
from rltutor.datasets.columns import LABELS, PROBABILITIES, find_roles, gather, unused
from rltutor.datasets.formats.packed import is_packed, unpack
from rltutor.datasets.formats.text import lines
from rltutor.datasets.log import Log, Rows, labels, numbers
from rltutor.errors import InputError

CHUNK_STEPS = 20_000
_BATCH_TYPES = ("SampleBatch", "MultiAgentBatch")
# What RLlib's policies add to a batch. People also drive `JsonWriter` by hand, with the env's own actions.
_POLICY_OUTPUTS = {"action_dist_inputs", "vf_preds", "advantages", "value_targets"}


def read(log: Log) -> Iterator[Rows]:
    log.budget.spend(log.path, bytes=log.path.stat().st_size)
    opening = next(filter(None, map(str.strip, lines(log.path))), "")
    unit, records = ("record", _document) if opening == "{" or opening[:1] == "[" else ("line", _one_a_line)
    chunk = None
    for number, record in records(log.path):
        where = f"{log.path}, {unit} {number}"
        log.from_rllib_writer |= isinstance(record, dict) and record.get("type") in _BATCH_TYPES
        batch = _batch(record, where)
        log.from_rllib_runner |= "action_dist_inputs" in batch or (
            log.from_rllib_writer and not _POLICY_OUTPUTS.isdisjoint(batch)
        )
        if chunk is None or batch.keys() != set(chunk.names) or len(chunk.places) >= CHUNK_STEPS:
            if chunk and chunk.places:
                yield chunk.rows(unit)
            before, chunk = chunk, _Chunk(log, list(batch), where)
            if before and (odd := (before.roles.keys() ^ chunk.roles.keys()) - PROBABILITIES):
                raise InputError(
                    f"{where}: only one of this {unit} and the one before has a key for "
                    f"{' and '.join(sorted(odd))}. Give every {unit} the same keys."
                )
        chunk.add(batch, number, where)
    if chunk and chunk.places:
        yield chunk.rows(unit)


def _one_a_line(path: Path) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(lines(path), start=1):
        if not line.strip():
            continue
        try:
            yield number, json.loads(line)
        except (RecursionError, ValueError) as error:
            cut = "" if line.endswith("\n") else "the last line is cut off, or "
            raise InputError(
                f"{path}, line {number}: {cut}it is not valid JSON ({getattr(error, 'msg', error)}). "
                "Each line must be one whole JSON object: repair or remove this one."
            ) from error


def _document(path: Path) -> Iterator[tuple[int, Any]]:
    """A list of records, or one indented record. It is parsed whole, so it has the limit of a line."""
    if path.stat().st_size > limits.MAX_LINE:
        raise InputError(
            f"{path} is one JSON document, and passes the limit of {limits.MAX_LINE:,} bytes. "
            "Write one JSON object a line."
        )
    try:
        document = json.loads("".join(lines(path)))
    except (RecursionError, ValueError) as error:
        raise InputError(
            f"{path}, line {getattr(error, 'lineno', 1)}: it is not valid JSON "
            f"({getattr(error, 'msg', error)}). Write one list of JSON objects, or one object a line."
        ) from error
    return enumerate(document if isinstance(document, list) else [document], start=1)


def _batch(batch: Any, where: str) -> dict[str, Any]:
    if isinstance(batch, dict) and isinstance(policies := batch.get("policy_batches"), dict):
        if len(policies) != 1:
            raise InputError(
                f"{where}: it holds the policies {list(policies)}, and a dataset is one policy's. "
                "Write each entry of policy_batches to a file of its own."
            )
        (batch,) = policies.values()
    if not isinstance(batch, dict):
        raise InputError(f"{where}: it is a JSON {type(batch).__name__}. Write one JSON object a line.")
    batch.pop("type", None)
    return batch


class _Chunk:
    """Steps of consecutive records that have the same keys."""

    def __init__(self, log: Log, names: list[str], where: str) -> None:
        self.log, self.names = log, names
        self.roles = find_roles(names, log.columns, where)
        log.unused += unused(names, self.roles)
        self.values: dict[str, list] = {names[i]: [] for found in self.roles.values() for i in found}
        self.places: list[int] = []
        self.time_limit: list[bool] = []

    def add(self, batch: dict[str, Any], number: int, where: str) -> None:
        values = {
            k: unpack(batch[k], self.log.budget, where) if is_packed(batch[k]) else batch[k]
            for k in self.values
        }
        rewards, infos = values[self.names[self.roles["rewards"][0]]], batch.get("infos")
        if not _is_column(rewards):
            values, rewards, infos = {k: [value] for k, value in values.items()}, [rewards], [infos]
        steps = len(rewards)
        self.log.budget.spend(where, steps=steps)
        ids = [self.names[self.roles[role][0]] for role in LABELS if role in self.roles]
        for name, column in values.items():
            if name in ids and not _is_column(column):
                column = [column] * steps
            if not _is_column(column) or len(column) != steps:
                raise InputError(
                    f"{where}: it has {steps} rewards but "
                    f"{len(column) if _is_column(column) else 'no list of'} values for {name!r}. Every "
                    "column needs one value a step."
                )
            self.values[name].extend(column)
        self.places += [number] * steps
        # Gym's TimeLimit wrapper left its mark here before there was a flag for truncation.
        infos = infos if isinstance(infos, list) and len(infos) == steps else [None] * steps
        self.time_limit += [
            isinstance(info, dict) and info.get("TimeLimit.truncated") is True for info in infos
        ]

    def rows(self, unit: str) -> Rows:
        rows = Rows({}, self.log.path, np.array(self.places), unit)

        def column(role: str, position: int) -> np.ndarray:
            values = self.values[self.names[position]]
            if role in LABELS:
                return labels(values)
            return numbers(values, repr(self.names[position]), rows.where)

        rows.columns = gather(self.roles, column) | {"time_limit": np.array(self.time_limit)}
        return rows


def _is_column(value: object) -> bool:
    return isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim > 0)
