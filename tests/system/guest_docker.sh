#!/bin/bash
# Runs in the guest under systemd, for test_guest_systemd.py: the manual's three commands, on the package's files,
# against Docker with its systemd driver. Its arguments are Docker's PATH and options. Its socket is the guest's own.
set -euxo pipefail
exec 2>docker.steps
export PATH=$1
await() { timeout 60 sh -c "until $1; do sleep 0.2; done"; }
sudo() { "$@"; }
# Prints when it began, and then when its cgroup had a limit.
noisy() {
  # shellcheck disable=SC2016 # the container's shell expands these
  docker run --detach --name web1 --network=none --log-driver=none --volume=/run/disk:/disk localhost/busybox /bin/sh -c '
    read began _ </proc/uptime
    until read limits </sys/fs/cgroup/io.max; do dd if=/dev/zero of=/disk/noise bs=64k count=8 oflag=direct; sleep 0.05; done
    read now _ </proc/uptime; echo $began $now $limits >/disk/limited; sleep 1000'
}
finish() {
  { journalctl --quiet --unit=iofair --unit=dockerd; iofair stat; } >docker.journal || true
  docker rm --force web1 || true
  systemctl stop dockerd
  systemctl disable --now iofair
  rm -r /etc/iofair /lib/systemd/system/iofair.service
}
trap finish EXIT

systemd-run --quiet --unit=dockerd --service-type=notify --setenv=PATH="$PATH" --property=Delegate=yes \
  "$(command -v dockerd)" --storage-driver=vfs "${@:2}"
docker import image.tar localhost/busybox
noisy
cp -r package/etc/iofair /etc
cp package/lib/systemd/system/iofair.service /lib/systemd/system
sh package/DEBIAN/postinst configure

# shellcheck disable=SC2016 # Markdown's fences
mapfile -t commands < <(sed -n '/tested with Docker/,/^```$/p' "$(dirname "$0")/../../docs/watch.md" | grep ^sudo)
echo ${#commands[@]} >docker.commands
eval "${commands[0]}"
# What a person does by taking a moment before the next command.
await 'iofair stat | grep -q "^containers/web1 .*MB"'
eval "${commands[1]}" >docker.stat
eval "${commands[2]}"
await 'test -s /run/disk/limited'
mv /run/disk/limited docker.first
docker rm --force web1
noisy
await 'test -s /run/disk/limited'
mv /run/disk/limited docker.again
iofair stat --json >docker.json
