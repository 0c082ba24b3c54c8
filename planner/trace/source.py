"""The bytes of a log: opened, decompressed and decoded, within limits."""

import io
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from planner.errors import InputError
from planner.files import decode_stream

MIB = 2**20
HEAD = 65_536
MAX_BYTES = 64 * 1024 * MIB
MAX_DOCUMENT = 512 * MIB  # what is parsed in one piece: a JSON value, a workbook
MAX_LINE = 16 * MIB  # of a table
MAX_RATIO = 300  # of decompressed to compressed size, once past FREE_BYTES
FREE_BYTES = 16 * MIB

COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}
REFUSED = {
    b"version https://git-lfs": "This is a Git LFS pointer, not the data. Run `git lfs pull` "
    "in its repository, or download the file itself.",
    b"\xd0\xcf\x11\xe0": "This is an old or encrypted Excel file. Save it as xlsx or CSV.",
    b"\xfd7zXZ": "This is xz-compressed. Decompress it; gzip and zstd are read directly.",
    b"BZh9": "This is bzip2-compressed. Decompress it; gzip and zstd are read directly.",
}


class LogFile(io.RawIOBase):
    """A file or pipe whose first bytes can be examined, and whose size is watched."""

    def __init__(self, file: IO[bytes], compressed: "LogFile | None" = None) -> None:
        self.file, self.compressed, self.size = file, compressed, 0
        # Reading well ahead exposes a decompression bomb before any of it is parsed.
        self._unread = memoryview(self._take(2 * FREE_BYTES if compressed else HEAD))
        self.head = bytes(self._unread[:HEAD])

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data, self._unread = self._unread[: len(buffer)], self._unread[len(buffer) :]
        data = data or memoryview(self._take(len(buffer)))
        buffer[: len(data)] = data
        return len(data)

    def _take(self, count: int) -> bytes:
        data = self.file.read(count)
        self.size += len(data)
        check_size(self.size, MAX_BYTES, "The log")
        if self.compressed and self.size > max(FREE_BYTES, MAX_RATIO * self.compressed.size):
            raise InputError(
                f"It expands over {MAX_RATIO} times. If it really is a log, decompress it first."
            )
        return data

    def seekable_copy(self) -> IO[bytes]:
        """The same bytes for Parquet and xlsx, which are read from the end."""
        if not self.compressed and self.file.seekable():
            self.file.seek(0)
            return self.file
        copy = io.BytesIO()
        while data := self.read(MIB):
            copy.write(data)
            check_size(copy.tell(), MAX_DOCUMENT, "A piped or compressed Parquet or xlsx file")
        return copy

    def blocks(self, size: int, max_line: int) -> Iterator[str]:
        """The text, in blocks of whole lines that end in a line feed (but for the last)."""
        parts: list[str] = []  # of the line that has not ended yet
        length = 0
        for piece in decode_stream(io.BufferedReader(self), size):
            end = piece.rfind("\n") + 1
            length += piece.find("\n") if end else len(piece)
            check_size(length, max_line, "A line")
            if end:
                yield "".join([*parts, piece[:end]])
                parts, length = [], len(piece) - end
            parts.append(piece[end:])
        if length:
            yield "".join(parts)


@contextmanager
def opened(source: str | Path | bytes) -> Iterator[LogFile]:
    with ExitStack() as stack:
        try:
            if isinstance(source, bytes):
                stream = LogFile(io.BytesIO(source))
            elif str(source) == "-":
                stream = LogFile(sys.stdin.buffer)
            else:
                stream = LogFile(stack.enter_context(Path(source).open("rb")))
        except OSError as error:
            raise InputError(f"{error.strerror}. Give the path of a request log.") from error
        try:
            for magic, codec in COMPRESSIONS.items():
                if stream.head.startswith(magic):
                    stream = LogFile(pa.CompressedInputStream(stream, codec), stream)
                    break
            for magic, reason in REFUSED.items():
                if stream.head.startswith(magic):
                    raise InputError(reason)
            yield stream
        except (OSError, pa.ArrowException) as error:
            raise InputError("The file is damaged or cut off. Copy or export it again.") from error


def check_size(size: int, limit: int, what: str) -> None:
    if size > limit:
        raise InputError(f"{what} is over the limit of {limit // MIB:,} MiB. Split the log.")
