#!/bin/bash
# Runs in the guest under systemd, for test_guest_systemd.py. Each finding goes into a file named CASE.FINDING.
# With arguments it runs one of its functions, which is how they get into login sessions and services.
set -uo pipefail
out=/run/findings
cg=/sys/fs/cgroup
disk=/run/disk
self=/run/cases
cap=2MiB/s

await() {
  local deadline=$((SECONDS + 15))
  until "$@"; do ((SECONDS < deadline)) && sleep 0.1 || return; done
}
cgroup_of() { cut -d: -f3 "/proc/$1/cgroup"; }
limited() { grep -qs 'wbps=[0-9]' "$cg$(cgroup_of "$1")/io.max"; }
limited_or_ended() { limited "$1" || [[ ! -e /proc/$2 ]]; }
scopes() { systemctl "$@" list-units --all --plain --no-legend 'iofair-*' && find $cg -name 'iofair-*'; }
no_scopes() { [[ ! $(scopes "$@") ]]; }
bounded=(timeout --foreground --kill-after=10 40)
run() { "${bounded[@]}" iofair run --max $cap -- "${@:2}" 2>"$out/$1.said"; }
login() { runuser --login "$1" --command "$self ${*:2}"; }

# What runs as the governed command.

# write CASE KIND FLAG. dd times itself, since under emulation the start of `run` alone takes seconds.
write() {
  LC_ALL=C dd if=/dev/zero of="$disk/$1.$2" bs=16k count=384 "$3" 2>"$out/$1.$2" &
  while grep -hs TracerPid /proc/{$$,$!}/status; do sleep 0.1; done >>"$out/$1.tracers"
  wait $!
}

# writes CASE KIND...
writes() {
  local kind cgroup
  local -A flags=([direct]=oflag=direct [buffered]=conv=fsync)
  cgroup=$(cgroup_of $$)
  echo "$cgroup" >"$out/$1.cgroup"
  cat "$cg$cgroup/io.max" >"$out/$1.limits" 2>&1
  cat "$cg$cgroup/cgroup.controllers" >"$out/$1.controllers"
  for kind in "${@:2}"; do write "$1" "$kind" "${flags[$kind]}"; done
}

once_limited() {
  await limited $$
  "$@"
}

# inheritance CASE ARGUMENT...
inheritance() {
  printf '[%s]\n' "${@:2}" >"$out/$1.arguments"
  sort -z /proc/$$/environ | tr '\0' '\n' >"$out/$1.environment"
  pwd -P >"$out/$1.folder"
  cat >"$out/$1.input"
  cat <&7 >"$out/$1.descriptor"
  exit 42
}

# What calls iofair.

# pass_on CASE [WRAPPER...]
pass_on() (
  cd "$disk/a folder" || exit
  # shellcheck disable=SC2016 # systemd expands these in its own command lines
  local words=('$HOME' '${HOME}' '$$' '%n' '%%' 'two  blanks' "it's" '"quoted"' 'back\slash' '' ';' --user)
  ODD="${words[*]}" "${@:2}" $self inheritance "$1" "${words[@]}" <<<"some input" 7<<<"more input"
  echo $? >"$out/$1.status"
)

# scoped CASE [OPTION OF systemctl]
scoped() {
  cgroup_of $$ >"$out/$1.caller"
  run "$1" $self writes "$1" direct buffered
  pass_on "$1-bare" "${bounded[@]}"
  pass_on "$1-passed" run "$1-passed"
  "${bounded[@]}" strace -f --seccomp-bpf -y -o "$out/$1-traced.calls" -e signal=none \
    -e trace=execve,ptrace,/sync,/^open,pidfd_getfd \
    iofair run --max $cap -- dd if=/dev/zero of="$disk/$1-traced" bs=64k count=48 conv=fsync 2>"$out/$1-traced.said"
  await no_scopes "${@:2}"
  scopes "${@:2}" &>"$out/$1.scopes"
}

held() {
  cgroup_of $$ >"$out/$1.caller"
  run "$1" $self writes "$1" direct
}

held_beside_another() {
  sleep 1000 &
  held "$1"
  kill $!
}

# The `exit` keeps sh from becoming its child, so dd is below a grandchild.
held_grandchild() { run "$1" sh -c '"$@"; exit' sh $self writes "$1" direct; }

# attach CASE PID, for a dd that copies the pipe /run/CASE to the disk, and so writes just when it is fed.
attach() {
  local runner began
  feed() { "${bounded[@]}" head -c "$1" /dev/zero >&8; }
  exec 8<>"/run/$1"
  feed 1M
  cgroup_of "$2" >"$out/$1.before"
  "${bounded[@]}" iofair run --pid "$2" --max $cap 2>"$out/$1.said" 8>&- &
  runner=$!
  await limited_or_ended "$2" $runner
  began=$EPOCHREALTIME
  feed 6M && echo "$began $EPOCHREALTIME" >"$out/$1.times"
  cat "$cg$(cgroup_of $$)/io.max" >"$out/$1.shell-limits" 2>&1
  kill $runner 2>/dev/null
  echo $? >"$out/$1.signalled"
  wait $runner
  feed 1M
  echo $? >"$out/$1.fed"
  cgroup_of "$2" >"$out/$1.after"
  grep -r '=[0-9]' --include=io.max $cg >"$out/$1.limits"
  exec 8>&-
}
copier=(dd bs=64k iflag=fullblock oflag=direct status=none)

attach_in_session() {
  mkfifo /run/shared
  "${copier[@]}" if=/run/shared of=$disk/shared &
  attach shared $!
}

attach_in_service() {
  mkfifo /run/alone
  systemd-run --quiet --unit=alone --service-type=exec "${copier[@]}" if=/run/alone of=$disk/alone
  attach alone "$(systemctl show --value --property=MainPID alone)"
}

serve() {
  echo "group.writer = { cgroup = 'system.slice/writer.service', max = '$cap' }" >/run/policy.toml
  "${bounded[@]}" iofair serve /run/policy.toml 2>"$out/served.said" &
  await iofair stat &>/dev/null
  systemd-run --quiet --wait --unit=writer $self once_limited writes served buffered
  kill $!
  wait $!
}

# The processes of a unit that is named and placed as Debian's PostgreSQL. It notes how long it went with no limit.
cluster() {
  local began=$EPOCHREALTIME cgroup
  IFS=: read -r _ _ cgroup </proc/$$/cgroup
  until read -r _ 2>/dev/null <"$cg$cgroup/io.max" || ((SECONDS > 15)); do sleep 0.05; done
  echo "$began $EPOCHREALTIME $cgroup" >>$out/cluster.times
}

by_unit() {
  printf '[Service]\nType=oneshot\nExecStart=%s cluster\n' $self >/run/systemd/system/postgresql@.service
  echo "group.db = { unit = 'postgresql@*', each = { max = '$cap' } }" >/run/policy.toml
  "${bounded[@]}" iofair serve /run/policy.toml 2>"$out/cluster.said" &
  await iofair stat &>/dev/null
  systemctl start postgresql@15-main
  systemctl start postgresql@15-main
  iofair stat --json >$out/cluster.json
  kill $!
  wait $!
}

settings() { grep -r '' --include=cgroup.subtree_control --include='io.max' --include='io.weight' $cg | sort; }
is_counted() { iofair stat --json >$out/watched.json && grep -q would_slow_to $out/watched.json; }

# A reader in a unit that has no io controller.
watched() {
  local unit=$cg/system.slice/reader.service
  systemd-run --quiet --unit=reader dd if=/dev/vda of=/dev/null bs=4k iflag=direct
  echo "mode = 'watch'
    group.all = { unit = 'reader', each = { max = '10kB/s' } }" >/run/policy.toml
  ls $unit >$out/watched.files
  settings >$out/watched.before
  "${bounded[@]}" iofair serve /run/policy.toml 2>"$out/watched.said" &
  await is_counted 2>/dev/null
  settings >$out/watched.during
  kill $!
  wait $!
  systemctl stop reader
}

prepare() {
  # Read once, so that no later start waits for the host's files. Also, other users may not reach the originals.
  install "${IOFAIR:?}" /usr/bin/iofair
  install "$0" $self
  mkdir -m 777 $out $disk
  mkfs.ext4 -q -E nodiscard,lazy_journal_init=1 /dev/vda
  mount -o noinit_itable /dev/vda $disk
  chmod 777 $disk
  mkdir "$disk/a folder"
  useradd --create-home --shell /bin/bash iofair-plain
  useradd --create-home --shell /bin/bash iofair-delegated
  drop_in=/etc/systemd/system/user@$(id -u iofair-delegated).service.d
  mkdir "$drop_in"
  printf '[Service]\nDelegate=io memory\n' >"$drop_in/delegate.conf"
}

bench() {
  printf '%s\n' '[a]' direct=1 size=64k >/run/jobs.fio
  "${bounded[@]}" iofair bench /run/jobs.fio --cgroups --dir $disk --repeat 1 --json >"$out/bench.json" 2>"$out/bench.said"
  await no_scopes
  scopes >"$out/bench.scopes"
}

in_root_session() {
  scoped root
  bench
  attach_in_session
}

if (($#)); then
  "$@"
  exit
fi
set -e
prepare
# A case that fails must not take the others with it.
set +e
watched
login root in_root_session
login iofair-delegated scoped delegated --user
echo 0 >/proc/sys/kernel/yama/ptrace_scope
login iofair-plain held plain
echo 1 >/proc/sys/kernel/yama/ptrace_scope && login iofair-plain held_grandchild yama
echo 0 >/proc/sys/kernel/yama/ptrace_scope
systemd-run --quiet --wait --unit=limited --property=MemoryMax=300M $self held_beside_another service
attach_in_service
serve
by_unit
journalctl --quiet >journal
cp $out/* .
