#!/bin/bash
# Runs in the guest for test_guest_devices.py, with an empty 256 MiB disk as /dev/vda.
set -euxo pipefail
export XDG_STATE_HOME=/run/state

map() {
  dmsetup create --noudevsync "$1" --table "$2"
  dmsetup mknodes
}

# policy NAME...: a volume for each mapped device, or for the disk itself.
policy() {
  local name path
  printf 'listen = ["/run/nbd"]\ncontrol = "/run/control"\n'
  for name; do
    [[ $name == vda ]] && path=/dev/vda || path=/dev/mapper/$name
    printf '[volume.%s]\npath = "%s"\n' "$name" "$path"
  done
} >/run/policy.toml

# refused CASE NAME...
refused() {
  policy "${@:2}"
  ! "$IOFAIR" check /run/policy.toml 2>"$1"
}

map one "0 131072 linear /dev/vda 0"
map two "0 131072 linear /dev/vda 131072"
map upper "0 131072 linear /dev/mapper/two 0"
map broken "0 2048 error"
# Its second segment is the last sector of `one`.
dmsetup create --noudevsync straddling <<TABLE
0 2048 linear /dev/vda 262144
2048 1 linear /dev/vda 131071
TABLE
dmsetup mknodes

policy one upper
"$IOFAIR" check /run/policy.toml >apart
refused same-sectors one straddling
refused under-a-map vda

policy one upper
"$IOFAIR" serve /run/policy.toml &
daemon=$!
until [[ -S /run/nbd ]]; do
  kill -0 $daemon
  sleep 0.1
done

nbd-client -unix /run/nbd /dev/nbd0 -name one -connections 2 -block-size 512
mkfs.ext4 -q /dev/nbd0
mkdir /run/mount
mount /dev/nbd0 /run/mount
head -c 8M /dev/urandom | tee /run/mount/file | cksum >sums
fstrim /run/mount
umount /run/mount
e2fsck -fn /dev/nbd0
nbd-client -d /dev/nbd0
"$IOFAIR" stat --control /run/control --json >counters

policy broken
"$IOFAIR" reload --control /run/control
qemu-io -f raw -c "read 0 4k" -c "write 0 4k" "nbd+unix:///broken?socket=/run/nbd" >errors || true
kill $daemon
wait $daemon || true

mount /dev/mapper/one /run/mount
cksum </run/mount/file >>sums
refused beside-a-mount straddling

echo mq-deadline >/sys/block/vda/queue/scheduler
"$IOFAIR" advise /run/mount >advice-before
sed -n 's/^ *\(echo .*\)/\1/p' advice-before | bash -e
mkdir /sys/fs/cgroup/example
"$IOFAIR" advise /run/mount --json >advice-after
