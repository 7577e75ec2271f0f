"""Checksums that lie inside the bytes they cover, as a metadata entry that other readers pass over.

A seal gives the length and the SHA-256 of those bytes, taken with the seal itself blank.
"""

import hashlib
import io
import re
from typing import BinaryIO

KEY = "rltutor.seal"
# JSON holds no raw tab, so nothing in a provenance can be taken for a seal.
BLANK = f"bytes={0:016}\tsha256={0:064}"

_SEAL = re.compile(rb"bytes=(\d{16})\tsha256=[0-9a-f]{64}")


def find(metadata: bytes) -> tuple[int, int] | None:
    """The place of the last seal in `metadata`, and the length that it states."""
    found = list(_SEAL.finditer(metadata))
    return (found[-1].start(), int(found[-1][1])) if found else None


def stamp(file: BinaryIO, place: int, after: bytes = b"") -> bytes:
    """Fill in the blank seal at `place`, and return it. `after` chains it to an earlier seal."""
    seal = _seal_for(file, place, after)
    file.seek(place)
    file.write(seal)
    return seal


def verified(file: BinaryIO, place: int, after: bytes = b"") -> bytes | None:
    """The seal at `place`, if it is the one that `stamp` would put there."""
    seal = _seal_for(file, place, after)
    file.seek(place)
    return seal if file.read(len(seal)) == seal else None


def _seal_for(file: BinaryIO, place: int, after: bytes) -> bytes:
    digest = hashlib.sha256(after)
    file.seek(0)
    for start in range(0, place, 2**20):
        digest.update(file.read(min(2**20, place - start)))
    file.seek(len(BLANK), io.SEEK_CUR)
    digest.update(BLANK.encode() + file.read())
    return f"bytes={file.tell():016}\tsha256={digest.hexdigest()}".encode()
