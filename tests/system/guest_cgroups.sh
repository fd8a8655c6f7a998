#!/bin/bash
# Runs in the guest, for test_guest_cgroups.py. Each finding goes into a file of its name.
set -euo pipefail
out=$PWD
cg=/sys/fs/cgroup
# Read once, so that no later start waits for the host's files.
cp "${IOFAIR:?}" /run/iofair-program
iofair=/run/iofair-program

inside() { sh -c 'echo $$ >"$0/cgroup.procs" && exec "$@"' "$cg/$1" "${@:2}"; }
settings() { find $cg -name io.max -o -name cgroup.subtree_control | sort | xargs grep -H '' || true; }
await() { for _ in {1..300}; do "$@" && return; sleep 0.1; done; echo "never: $*" && exit 1; }
timed() {
  local began=$EPOCHREALTIME
  "${@:2}" 2>"$out/$1.said"
  echo "$began $EPOCHREALTIME" >"$out/$1.times"
}
serve() {
  $iofair serve /run/policy.toml 2>>"$out/log" &
  daemon=$!
  await $iofair stat &>/dev/null
}

mkfs.ext4 -q -E nodiscard,lazy_journal_init=1 /dev/vda
mkdir /run/disk
mount -o noinit_itable /dev/vda /run/disk
cd /run/disk
"$(</proc/sys/kernel/modprobe)" zram
echo 16M >/sys/block/zram0/disksize
mkdir -p $cg/apps/web-1 $cg/apps/heavy $cg/busy/child
settings >"$out/before"

timed direct $iofair run --max 4MiB/s -- dd if=/dev/zero of=old bs=256k count=16 oflag=direct
timed buffered $iofair run --max 4MiB/s -- dd if=/dev/zero of=new bs=256k count=16
settings >"$out/after-run"

printf '%s\n' '[a]' direct=1 bs=64k size=1m time_based runtime=1 >/run/jobs.fio
echo 'group.a.max = "1MB/s"' >/run/policy.toml
$iofair bench /run/jobs.fio --cgroups --policy /run/policy.toml --scheduler fair --repeat 1 --json >"$out/bench"
settings >"$out/after-bench"

sleep 1000 &
echo $! >$cg/busy/cgroup.procs
echo 'group.a.cgroup = "busy/child"' >/run/policy.toml
$iofair check /run/policy.toml 2>"$out/refusal" || true
kill $!

mkfs.ext4 -q -E nodiscard,lazy_journal_init=1 /dev/vdb 16M
mkdir /run/journalled
mount -o data=journal /dev/vdb /run/journalled
echo 'group.a = { cgroup = "apps", max = "1MB/s" }
group.b = { cgroup = "busy", disk = "/dev/zram0", weight = 300 }' >/run/policy.toml
$iofair check --json /run/policy.toml >"$out/check"

echo 'group.web = { cgroup = "apps/**/web-*", each = { max = "4MiB/s" } }
group.heavy = { cgroup = "apps/heavy", max = "20MiB/s" }' >/run/policy.toml
serve
mkdir $cg/apps/web-2
await grep -q rbps $cg/apps/web-2/io.max
cat $cg/apps/web-2/io.max >"$out/limits"
timed governed inside apps/web-2 dd if=/dev/zero of=two bs=256k count=16 conv=fsync
rmdir $cg/apps/web-2

odd=$cg/apps/caf$'\xe9'
mkdir -p "$odd/web-3"
await grep -qs rbps "$odd/web-3/io.max"
agent=$(cat /proc/$daemon/task/*/children)
kill -STOP "${agent% }"
await test ! -e "/proc/${agent% }"
await grep -qs rbps "$odd/web-3/io.max"
cat "$odd/web-3/io.max" >"$out/revived"
rmdir "$odd/web-3" "$odd"

echo 128M >$cg/apps/heavy/memory.max
inside apps/heavy dd if=/dev/zero of=one bs=1M count=900 &
await grep -q '^max [1-9]' $cg/apps/heavy/memory.events
sleep 1
$iofair stat --json >"$out/stat"
cat $cg/apps/heavy/memory.events >"$out/memory"
xargs kill -9 <$cg/apps/heavy/cgroup.procs
wait $! || true
echo max >$cg/apps/heavy/memory.max

kill -9 $daemon
wait $daemon || true
serve
kill $daemon
wait $daemon
settings >"$out/after-serve"

echo +io >$cg/cgroup.subtree_control
echo +io >$cg/apps/cgroup.subtree_control
echo "$(</sys/block/vda/dev) rbps=100000" >$cg/apps/web-1/io.max
inside apps/web-1 dd if=old of=/dev/null bs=16k iflag=direct &
await grep -q 'rios=[1-9]' $cg/apps/web-1/io.stat
$iofair top --json >"$out/top-pressure"
echo 0 >$cg/apps/web-1/cgroup.pressure
$iofair top --json >"$out/top-threads"
xargs kill -9 <$cg/apps/web-1/cgroup.procs
