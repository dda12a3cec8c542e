---
__glm_server_uses_gpus: "{{ glm_server_device == 'cuda' }}"
__glm_server_has_guest: "{{ glm_server_platform | default('metal') != 'metal' }}"
__glm_server_host: "{{ ansible_facts.glm_host }}"
# The hosts that make up this server.
__glm_server_peers: "{{ groups.glm_servers if glm_server_cluster_interface else [inventory_hostname] }}"
__glm_server_has_api: "{{ inventory_hostname == __glm_server_peers[0] }}"
__glm_server_root: /opt/glm-server
__glm_server_pulled: "{{ glm_server_models_dir }}/pulled"
__glm_server_guest: "{{ (glm_server_guest_id if glm_server_platform == 'proxmox' else glm_server_guest_name) | string }}"
__glm_server_attach: >-
  {{ {'proxmox': ['/usr/sbin/pct', 'exec', __glm_server_guest, '--'],
      'lxc': ['lxc-attach', '--clear-env', '--name', __glm_server_guest, '--'],
      'metal': []}[glm_server_platform] }}
__glm_server_serve_arguments: >-
  {{ ['--device', glm_server_device, '--host', glm_server_host, '--port', glm_server_port | string]
     + __server_cluster_arguments | default([]) + glm_server_arguments | map('string') | list }}
__glm_server_packages: "{{ __glm_server_packages_of[ansible_facts.distribution] }}"
__glm_server_packages_of:
  Debian:
    host: [nvidia-kernel-open-dkms, nvidia-driver-cuda, nvidia-persistenced, nvidia-modprobe]
    guest: [libcuda1, libnvidia-ml1, libnvidia-ptxjitcompiler1]
  Ubuntu:
    host: [nvidia-dkms-open, libnvidia-compute, nvidia-persistenced, nvidia-modprobe]
    guest: [libnvidia-compute]
