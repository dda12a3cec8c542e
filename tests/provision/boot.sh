#!/bin/sh
# boot.sh ROOT UV_CACHE BYTECODE. Runs as process 1 of new namespaces, and becomes ROOT's systemd.
# The kernel is the machine's: its settings are mounted read-only, and modules and clock are out of reach.
set -eu
root=$1
mount --bind "$root" "$root"
cd "$root"
mount -t tmpfs -o mode=755 tmpfs dev
mkdir dev/pts dev/shm dev/.lxc dev/.lxc/proc dev/.lxc/sys dev/.rig dev/.rig/driver dev/.rig/module dev/.rig/pci
for node in null zero full random urandom tty; do cp -a /dev/$node dev/; done
mount -t devpts -o newinstance,ptmxmode=0666,mode=620,gid=5 devpts dev/pts
ln -s pts/ptmx dev/ptmx
ln -s null dev/console
mount -t proc proc proc
mount -t sysfs sysfs sys
mount -o remount,bind,ro sys
mount -t cgroup2 cgroup2 sys/fs/cgroup
# A guest may mount proc and sysfs only if some mount of each is uncovered.
mount -t proc proc dev/.lxc/proc
mount -t sysfs sysfs dev/.lxc/sys
for path in proc/sys proc/sysrq-trigger; do [ ! -e $path ] || mount --bind -o ro $path $path; done
mount --bind dev/.lxc/proc/sys/net proc/sys/net
cat proc/sys/kernel/random/uuid >dev/.rig/boot_id
mount --bind dev/.rig/boot_id proc/sys/kernel/random/boot_id
mount --bind dev/.rig/driver proc/driver
mount --bind dev/.rig/module sys/module
mount --bind dev/.rig/pci sys/bus/pci/devices
mkdir -p rig/machine-cache rig/lower rig/upper rig/work rig/cache rig/bytecode old
mount --bind -o ro "$2" rig/machine-cache
mount --bind "$3" rig/bytecode
pivot_root . old
umount -l /old
# The machine's uv cache, as the guest's root sees it: its own, with every write kept in the rig.
mount --bind -o ro,X-mount.idmap=b:0:100000:65536 /rig/machine-cache /rig/lower
chown 100000:100000 /rig/upper
mount -t overlay -o lowerdir=/rig/lower,upperdir=/rig/upper,workdir=/rig/work overlay /rig/cache
/usr/local/sbin/power-on
exec setpriv --bounding-set=-sys_module,-sys_time,-sys_rawio,-syslog,-wake_alarm,-audit_control,-audit_read \
    env -i container=lxc /sbin/init
