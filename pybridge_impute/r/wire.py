"""Messages between Python and a worker: a JSON header followed by raw numeric buffers.

The worker runs under another interpreter, so this module uses only the standard library.

An R value travels as ``None`` or ``{"type": ..., "data": ..., "attributes": {...}}``. The data is a
buffer for "double", "integer" and "logical", a list of strings for "character" and a list of
values for "list".
"""

import json
import struct
from io import RawIOBase
from typing import Any

Message = dict[str, Any]

_SIZE = struct.Struct("<Q")
_MAX_SINGLE_WRITE_BYTES = 1 << 16


def send(pipe: RawIOBase, message: Message) -> None:
    """Write a message, in which any object that JSON cannot hold is a contiguous buffer."""
    buffers: list[memoryview] = []

    def extract_buffer(buffer: Any) -> Message:
        view = memoryview(buffer)
        buffers.append(view.cast("B") if view.nbytes else memoryview(b""))
        return {"$buffer": view.nbytes}

    header = json.dumps(message, default=extract_buffer).encode()
    parts: list[bytes | memoryview] = [_SIZE.pack(len(header)), header, *buffers]
    for part in [b"".join(parts)] if sum(map(len, parts)) < _MAX_SINGLE_WRITE_BYTES else parts:
        view = memoryview(part)
        while view:
            view = view[pipe.write(view) :]


def receive(pipe: RawIOBase) -> Message:
    """Read a message. Raises EOFError if the peer has closed the pipe."""

    def read(size: int) -> bytearray:
        data = bytearray(size)
        view = memoryview(data)
        while view:
            count = pipe.readinto(view)
            if not count:
                raise EOFError
            view = view[count:]
        return data

    def restore_buffer(item: Message) -> Message | bytearray:
        return read(item["$buffer"]) if "$buffer" in item else item

    (size,) = _SIZE.unpack(read(_SIZE.size))
    message: Message = json.loads(read(size), object_hook=restore_buffer)
    return message
