#!/bin/sh
# Puts its arguments on the kernel's command line, for GRUB and for Proxmox's systemd-boot.
set -eu
done=/etc/glm-server/iommu
[ "$(cat $done 2>/dev/null)" != "$*" ] || exit 0
if [ -f /etc/kernel/cmdline ]; then
    sed -i -E "s/ (amd_|intel_)?iommu=(pt|off)//g; 1s/\$/ $*/" /etc/kernel/cmdline
fi
if command -v update-grub >/dev/null; then
    mkdir -p /etc/default/grub.d
    echo "GRUB_CMDLINE_LINUX_DEFAULT=\"\$GRUB_CMDLINE_LINUX_DEFAULT $*\"" >/etc/default/grub.d/zz-glm-server.cfg
    update-grub
fi
if [ -s /etc/kernel/proxmox-boot-uuids ]; then
    proxmox-boot-tool refresh
fi
echo "$*" >$done
echo changed
