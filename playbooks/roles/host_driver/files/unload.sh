#!/bin/sh
# Unloads the driver. The arguments are the command that enters the guest, if there is one.
"$@" systemctl stop glm-server.service
systemctl stop nvidia-persistenced.service glm-server-gpus.service
modprobe -r -a nvidia_drm nvidia_modeset nvidia_uvm nvidia && exit 0
# Something else holds it. Until the reboot, the old driver serves on.
systemctl start nvidia-persistenced.service
"$@" systemctl start --no-block glm-server.service
exit 1
