"""Real tools as reproducible jobs. Each run gets the same ext4, uncached, on a loop device of its own.

A job runs at the top of that filesystem, reads `in`, writes `out`, and has its temporary files in `tmp`.
"""

import contextlib
import hashlib
import os
import random
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import rig
from rig import KIB, MIB

USERS = {"root": [], "nobody": rig.NOBODY}
# A tool may hang once a call was cut short, as fio does after a short io_getevents.
PATIENCE_SECONDS = 60
ENVIRONMENT = {
    "PATH": "/usr/bin:/bin",
    "GIT_AUTHOR_DATE": "2020-01-01T00:00Z",
    "GIT_COMMITTER_DATE": "2020-01-01T00:00Z",
    "RESTIC_REPOSITORY": "out/repository",
    "RESTIC_PASSWORD": "lab",
}
GITCONFIG = "[user]\nname = lab\nemail = lab@example.org\n[safe]\ndirectory = *\n[gc]\nauto = 0\n"


def bash(folder: Path, script: str) -> list[str]:
    """The script's errors join its output, which leaves standard error to iofair."""
    variables = ENVIRONMENT | {"HOME": str(folder), "TMPDIR": str(folder / "tmp")}
    settings = [f"{name}={value}" for name, value in variables.items()]
    return ["env", "-i", "-C", str(folder), *settings, "bash", "-ec", f"set -o pipefail; umask 22; exec 2>&1; {script}"]


def shell(folder: Path, script: str) -> str:
    done = subprocess.run(bash(folder, script), stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        raise RuntimeError(f"`{script}` failed with status {done.returncode}:\n{done.stdout}")
    return done.stdout


def tree(folder: Path, mib: int) -> None:
    """A third of the bytes in small files, and the rest in four large ones."""
    noise = random.Random(mib)
    for number in range(mib * 40):
        small = folder / f"in/small/{number // 100}/{number}"
        small.parent.mkdir(parents=True, exist_ok=True)
        small.write_bytes(noise.randbytes(noise.randrange(16 * KIB)))
    for number in range(4):
        with (folder / f"in/large{number}").open("wb") as large:
            large.writelines(noise.randbytes(MIB // 6) for _ in range(mib))
    (folder / "in/link").symlink_to("large0")


def archive(folder: Path, mib: int) -> None:
    tree(folder, mib)
    shell(folder, "tar --sort=name --remove-files -cf all.tar in; mkdir in; mv all.tar in")


def history(folder: Path, mib: int, then: str) -> None:
    """Makes the tree a repository of three commits, whose objects are loose."""
    tree(folder, mib)
    commits = "for part in small 'large[01]' .; do git -c core.compression=0 add $part; git commit -qm $part; done"
    shell(folder, f"cd in; git init -qb main; {commits}; rm -r ./*; cd ..; {then}")


def loose_repository(folder: Path, mib: int) -> None:
    history(folder, mib, "mv in/.git out")


def packed_repository(folder: Path, mib: int) -> None:
    history(folder, mib, "git -C in -c core.compression=0 repack -qad --window=0")


def empty_backup(folder: Path, mib: int) -> None:
    tree(folder, mib)
    shell(folder, "restic --no-cache init")


def transactions(folder: Path, mib: int) -> None:
    """Each commit goes through the rollback journal, and rewrites some older pages."""
    lines = ["create table t(id integer primary key, key, body);", "create index by_key on t(key);"]
    for start in range(0, mib * 400, 100):
        rows = f"select value, sha3(value), printf('%.900c', value % 7) from generate_series({start}, {start + 99})"
        change = f"update t set key = sha3(key) where id between {start // 2} and {start // 2 + 4}"
        lines.append(f"begin; insert into t {rows}; {change}; commit;")
    lines.append("select count(*), hex(max(key)) from t;")
    (folder / "in/work.sql").write_text("\n".join(lines))


MAKEFILE = """
out/program: $(patsubst in/%.c,out/%.o,$(sort $(wildcard in/*.c)))
\tcc -o $@ $^
out/%.o: in/%.c
\tcc -c -o $@ $<
"""
UNIT = """
int puts(const char *);
static char table[1 << 18] = "unit {0}";
__attribute__((constructor)) static void greet(void) {{ puts(table); }}
"""


def sources(folder: Path, mib: int) -> None:
    """Tables make the objects large, so that a build has I/O worth capping."""
    (folder / "Makefile").write_text(MAKEFILE)
    (folder / "in/main.c").write_text("int main(void) { return 0; }\n")
    for number in range(mib * 2):
        (folder / f"in/unit{number}.c").write_text(UNIT.format(number))


def fio_job(options: str) -> Callable[[Path, int], None]:
    def prepare(folder: Path, mib: int) -> None:
        # fio's other checksums put the time in each block, and then no two files are equal.
        common = f"filename=out/data size={mib}m rw=randwrite bs=64k verify=pattern verify_pattern=%o"
        (folder / "in/job.fio").write_text("\n".join(["[job]", *common.split(), *options.split(), ""]))

    return prepare


# Unbuffered, Python drops the rest of a write that was cut short.
CAT = """
import sys
with open("in/text") as file:
    while text := file.read(1 << 20):
        sys.stdout.write(text)
"""


def text(folder: Path, mib: int) -> None:
    (folder / "cat.py").write_text(CAT)
    noise = random.Random(mib)
    with (folder / "in/text").open("w") as file:
        file.writelines(noise.randbytes(64).hex() * 8 for _ in range(mib * KIB))


THREADS = """
import hashlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

def copy(source):
    digest = hashlib.sha256()
    with source.open("rb") as old, open(f"out/{source.name}", "wb", buffering=0) as new:
        while block := old.read(1 << 17):
            digest.update(block)
            new.write(block)
    return f"{source} {digest.hexdigest()}"

with ThreadPoolExecutor(64) as pool:
    print(*pool.map(copy, sorted(path for path in Path("in").rglob("*[0-9]") if path.is_file())), sep="\\n")
"""


def tree_and_copier(folder: Path, mib: int) -> None:
    tree(folder, mib)
    (folder / "threads.py").write_text(THREADS)


@dataclass(frozen=True)
class Workload:
    prepare: Callable[[Path, int], None]
    command: str
    # For files that differ from run to run: prints what they hold, and leaves in `out` only what must be equal.
    examine: str = ""


FSCK = "cd out; git fsck --full --strict; git log --format='%H %T'; git count-objects; rm -r .git"
RESTORE = "restic -q --no-cache check; restic -q --no-cache restore latest --target out; rm -r out/repository"
# The fields are the error, and the KiB read and written.
FIO = "fio --minimal in/job.fio | cut -d';' -f5,6,47"
WORKLOADS = {
    "tar-create": Workload(tree, "tar --sort=name -cvf out/all.tar in"),
    "tar-extract": Workload(archive, "tar -C out -xvf in/all.tar"),
    "rsync": Workload(tree, "rsync -ai in out | sort"),
    "cp": Workload(tree, "cp -av in out | sort"),
    "git-clone": Workload(packed_repository, "git clone --no-local in out", FSCK),
    "git-gc": Workload(loose_repository, "git -C out gc", FSCK),
    "restic": Workload(empty_backup, "restic -q --no-cache backup in", RESTORE),
    "sqlite3": Workload(transactions, "sqlite3 -bail out/db <in/work.sql", "sqlite3 out/db 'pragma integrity_check'"),
    "make": Workload(sources, "make -s -j4; out/program"),
    "fio-libaio": Workload(fio_job("ioengine=libaio direct=1 iodepth=16 iodepth_batch_complete_min=4"), FIO),
    "fio-io_uring": Workload(fio_job("ioengine=io_uring direct=1 iodepth=16"), FIO),
    "fio-mmap": Workload(fio_job("ioengine=mmap"), FIO),
    # gzip is slow enough to keep the pipe full.
    "python-pipe": Workload(text, "python3 -u cat.py | gzip -1 | zcat | cksum"),
    "threads": Workload(tree_and_copier, "python3 threads.py"),
}


@dataclass
class Outcome:
    status: int
    output: str
    said: str  # by iofair
    seconds: float
    # On the device, with metadata and with what was dirty at the end.
    read_bytes: int
    written_bytes: int

    @property
    def moved_bytes(self) -> int:
        return self.read_bytes + self.written_bytes


def processes(link: str, path: Path) -> list[int]:
    """Those whose `cwd` or `exe` is this path or lies below it."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (process / link).readlink().is_relative_to(path):
                found.append(int(process.name))
    return found


@dataclass
class Job:
    """A workload on a mounted filesystem, to be run once."""

    workload: Workload
    device: Path
    folder: Path

    def counters(self) -> tuple[int, int]:
        shell(self.folder, "sync -f .")
        return rig.device_bytes(self.device)

    def kill(self) -> None:
        """Finds the job's processes by their folder, since fio's leave its session."""
        for pid in processes("cwd", self.folder):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def run(self, prefix: Sequence[str] = ()) -> Outcome:
        command, pipe = [*prefix, *bash(self.folder, self.workload.command)], subprocess.PIPE
        before, start = self.counters(), time.monotonic()
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, errors="replace") as process:
            try:
                output, said = process.communicate(timeout=PATIENCE_SECONDS)
            except BaseException:
                self.kill()
                process.terminate()
                try:
                    process.wait(10)
                finally:
                    process.kill()
                raise
        seconds, after = time.monotonic() - start, self.counters()
        return Outcome(process.returncode, output, said, seconds, after[0] - before[0], after[1] - before[1])

    def files(self) -> dict[str, str]:
        """What the run left, without owners and times."""
        found = {"(examined)": shell(self.folder, self.workload.examine)}
        for path in (self.folder / "out").rglob("*"):
            found[str(path.relative_to(self.folder))] = f"{path.lstat().st_mode:o} {content(path)}"
        return found


def content(path: Path) -> str:
    if path.is_symlink():
        return os.readlink(path)
    if path.is_dir():
        return ""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@dataclass
class Image:
    """A filesystem with a workload's inputs."""

    workload: Workload
    file: Path

    @contextlib.contextmanager
    def job(self) -> Iterator[Job]:
        copy = self.file.with_name("copy")
        subprocess.run(["cp", "--sparse=always", self.file, copy], check=True)
        try:
            with rig.loop_device(copy) as device, rig.mounted(device, "-o", "noinit_itable") as folder:
                folder.chmod(0o777)
                yield Job(self.workload, device, folder)
        finally:
            copy.unlink()


@contextlib.contextmanager
def image(workload: Workload, mib: int) -> Iterator[Image]:
    """`mib` is about the size of the job's data. The image is in memory, clear of the machine's own disk."""
    with rig.mounted("tmpfs", "-t", "tmpfs") as memory:
        top, file = memory / "top", memory / "image"
        for name in ("in", "out", "tmp"):
            (top / name).mkdir(parents=True)
        (top / ".gitconfig").write_text(GITCONFIG)
        workload.prepare(top, mib)
        shell(top, "chown -hR 65534:65534 .")
        options = ["-q", "-b4096", "-i16384", "-E", "nodiscard,lazy_itable_init=1,lazy_journal_init=1", "-d", str(top)]
        subprocess.run(["mkfs.ext4", *options, file, f"{512 + 4 * mib}M"], check=True, stdout=subprocess.DEVNULL)
        shutil.rmtree(top)
        yield Image(workload, file)


@contextlib.contextmanager
def public_program() -> Iterator[Path]:
    """A copy of iofair that every user can run, and that nobody else is running."""
    with rig.scratch() as folder:
        folder.chmod(0o755)
        yield Path(shutil.copy(rig.IOFAIR, folder))


def under(program: Path, user: str, disk: Path, *flags: str) -> list[str]:
    """The words that put a command under `iofair run`. Without --disk, root would limit the machine's own disks."""
    return [*USERS[user], str(program), "run", "--disk", str(disk), *flags, "--"]
