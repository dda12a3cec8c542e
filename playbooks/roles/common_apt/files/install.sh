#!/bin/sh
# Ansible's apt module needs Python, cannot move a held package, and stops at a half-done install.
set -eu
export DEBIAN_FRONTEND=noninteractive
apt="apt-get -qq -y -o DPkg::Lock::Timeout=600"
$apt check 2>/dev/null || { dpkg --configure -a || true; $apt --fix-broken install; }
# Proxmox's enterprise repository fails without a subscription; the install decides.
$apt update || true
$apt install --no-install-recommends --allow-downgrades --allow-change-held-packages "$@"
