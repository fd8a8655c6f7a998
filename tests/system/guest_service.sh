#!/bin/bash
# Runs in the guest under systemd, for test_guest_systemd.py: the unit, the udev rule and the manual's line for fstab.
# The folder has systemd's fstab generator, which the guest lacks.
set -euxo pipefail
project=$(dirname "$0")/../..
trap 'journalctl --quiet --unit=iofair --unit=mnt.mount --unit=systemd-udevd >fstab.journal' EXIT
control() { timeout 60 systemctl "$@"; }

[[ -x /usr/bin/iofair ]] || install "${IOFAIR:?}" /usr/bin/iofair
install -D -m 644 -t /etc/systemd/system "$project/packaging/iofair.service"
install -D -m 644 -t /etc/udev/rules.d "$project/packaging/60-iofair.rules"
install -D -t /run/systemd/system-generators systemd-fstab-generator
grep '^/dev/iofair/scratch ' "$project/docs/vms.md" >/etc/fstab
mkdir -p /etc/iofair /var/lib/iofair /mnt
echo 'volume.scratch = { path = "/var/lib/iofair/scratch.raw", ublk = true }' >/etc/iofair/iofair.toml
mkfs.ext4 -q /var/lib/iofair/scratch.raw 8M
# Each makes one transaction of both units, as a boot and a shutdown do.
both='iofair.service mnt.mount'
printf '[Unit]\nWants=%s\nAfter=%s\n' "$both" "$both" >/etc/systemd/system/up.target
printf '[Unit]\nConflicts=%s\nAfter=%s\n' "$both" "$both" >/etc/systemd/system/down.target

control daemon-reload
cp -r /run/systemd/generator generated
control start systemd-udevd
control start up.target
mountpoint /mnt
systemctl show --value --property=ExecMainStartTimestampMonotonic modprobe@ublk_drv >fstab.modprobe

exec 3>/mnt/file
sh "$project/packaging/debian/postinst" configure >fstab.upgrade 2>&1
sync /mnt/file
control restart iofair
echo kept >&3
exec 3>&-
mountpoint /mnt
sync /mnt/file
cp /mnt/file fstab.file

control start down.target
ls /sys/class/ublk-char >fstab.devices
