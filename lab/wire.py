"""A bare NBD client, for sending what well-behaved clients never would."""

import socket
import struct
from pathlib import Path

READ, WRITE, DISCONNECT, FLUSH, TRIM, CACHE, WRITE_ZEROES, BLOCK_STATUS = range(8)
OPTION_EXPORT_NAME, OPTION_LIST, OPTION_GO = 1, 3, 7
REQUEST_MAGIC, SIMPLE_REPLY_MAGIC = 0x25609513, 0x67446698


def request(command: int, offset: int, length: int, cookie: int = 0, flags: int = 0) -> bytes:
    return struct.pack(">IHHQQI", REQUEST_MAGIC, flags, command, cookie, offset, length)


def option(code: int, payload: bytes = b"") -> bytes:
    return struct.pack(">8sII", b"IHAVEOPT", code, len(payload)) + payload


class Client(socket.socket):
    """Greets the server and, given an export, selects it. Replies are simple ones."""

    def __init__(self, address: Path | int, export: str | None = None) -> None:
        """A number is a port of this machine."""
        super().__init__(socket.AF_INET if isinstance(address, int) else socket.AF_UNIX)
        try:
            self.connect(("127.0.0.1", address) if isinstance(address, int) else str(address))
            if self.family == socket.AF_INET:
                self.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.settimeout(20)
            self.take(18)
            self.sendall(struct.pack(">I", 3))  # fixed newstyle, no padding
            if export is not None:
                self.select(export)
        except (OSError, EOFError):
            self.close()
            raise

    def select(self, export: str) -> None:
        self.sendall(option(OPTION_EXPORT_NAME, export.encode()))
        self.take(10)

    def take(self, count: int) -> bytes:
        data = bytearray()
        while len(data) < count:
            part = self.recv(count - len(data))
            if not part:
                raise EOFError("the server closed the connection")
            data += part
        return bytes(data)

    def commit(self, offset: int) -> None:
        """Writes 4 KiB, and flushes it once that is answered."""
        for message in request(WRITE, offset, 4096) + bytes(4096), request(FLUSH, 0, 0):
            self.sendall(message)
            if error := self.reply()[0]:
                raise OSError(error, "a commit failed")

    def option_reply(self) -> int:
        """The type of the next reply to an option."""
        _, _, kind, length = struct.unpack(">QIII", self.take(20))
        self.take(length)
        return int(kind)

    def reply(self) -> tuple[int, int]:
        """The error and cookie of the next reply. The data of a read is left to `take`."""
        magic, error, cookie = struct.unpack(">IIQ", self.take(16))
        if magic != SIMPLE_REPLY_MAGIC:
            raise ValueError(f"{magic:#x} does not begin a reply")
        return error, cookie
