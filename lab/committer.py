"""Appends to a preallocated log as etcd does, and prints when each commit ended and how long it took.

Its arguments are the log's path and the seconds to run.
"""

import os
import sys
import time

COMMITS_PER_SECOND = 50
# The size that etcd's makers advise for testing a disk, and the size of its log files.
ENTRY_BYTES, LOG_BYTES = 2300, 64_000_000


def main(path: str, seconds: float) -> None:
    log = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
    os.posix_fallocate(log, 0, LOG_BYTES)
    os.fsync(log)
    entry, lines, due = os.urandom(ENTRY_BYTES), [], time.monotonic()
    end = due + seconds
    while (began := time.monotonic()) < end:
        os.write(log, entry)
        os.fdatasync(log)
        now = time.monotonic()
        lines.append(f"{time.time()} {now - began}")
        # What came during a slow commit goes into the next one, so there is no burst to catch up.
        due = max(due + 1 / COMMITS_PER_SECOND, now)
        time.sleep(due - now)
    print("\n".join(lines))


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]))
