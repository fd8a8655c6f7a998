"""libnbd as one of the lab's queues. Unlike theirs, it gets holes in its replies, and sets flags."""

import random

import nbd

import wire
from queues import Reply


class Libnbd:
    def __init__(self, server, export):
        self.handle, self.chance = server.connect(export), random.Random(1)
        self.out, self.buffers = {}, {}

    def send(self, request):
        command, offset, length, data = request
        handle, buffer = self.handle, nbd.Buffer.from_bytearray(bytearray(data or b"?" * length))
        flags = nbd.CMD_FLAG_FUA if self.chance.random() < 0.02 else 0
        match command:
            case wire.READ:
                cookie = handle.aio_pread(buffer, offset)
            case wire.WRITE:
                cookie = handle.aio_pwrite(buffer, offset, flags=flags)
            case wire.WRITE_ZEROES:
                cookie = handle.aio_zero(length, offset, flags=flags | self.chance.choice([0, nbd.CMD_FLAG_NO_HOLE]))
            case wire.TRIM:
                cookie = handle.aio_trim(length, offset, flags=flags)
            case wire.FLUSH:
                cookie = handle.aio_flush()
        self.out[cookie], self.buffers[cookie] = request, buffer

    def receive(self):
        """A request that has failed raises libnbd's error."""
        while True:
            for cookie in self.out:
                if self.handle.aio_command_completed(cookie):
                    return Reply(self.out.pop(cookie), False, self.buffers.pop(cookie).to_bytearray())
            self.handle.poll(-1)

    def close(self):
        self.handle.shutdown()
