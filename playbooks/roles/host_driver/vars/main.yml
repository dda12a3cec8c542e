---
__host_driver_headers: "{{ 'proxmox' if __glm_server_host.is_proxmox else 'linux' }}-headers-"
__host_driver_latest_headers: >-
  {{ 'proxmox-default-headers' if __glm_server_host.is_proxmox
     else 'linux-headers-' ~ __glm_server_host.kernels.next | regex_replace('^[0-9.]+(-[0-9]+|[+][^-]+)?-', '') }}
