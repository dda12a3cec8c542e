---
__glm_server_uses_gpus: "{{ __glm_server.device == 'cuda' }}"
__glm_server_has_guest: "{{ glm_server_platform | default('metal') != 'metal' }}"
__glm_server_host: "{{ ansible_facts.glm_host }}"
# The hosts that make up this server.
__glm_server_peers: "{{ groups.glm_servers if __glm_server.cluster_interface else [inventory_hostname] }}"
__glm_server_has_api: "{{ inventory_hostname == __glm_server_peers[0] }}"
__glm_server_root: /opt/glm-server
__glm_server_pulled: "{{ __glm_server.models_dir }}/pulled"
__glm_server_guest: "{{ (__glm_server.guest_id if glm_server_platform == 'proxmox' else __glm_server.guest_name) | string }}"
__glm_server_attach: >-
  {{ {'proxmox': ['/usr/sbin/pct', 'exec', __glm_server_guest, '--'],
      'lxc': ['lxc-attach', '--clear-env', '--name', __glm_server_guest, '--'],
      'metal': []}[glm_server_platform] }}
__glm_server_serve_arguments: >-
  {{ ['--device', __glm_server.device, '--host', __glm_server.host, '--port', __glm_server.port | string]
     + __server_cluster_arguments | default([]) + __glm_server.arguments | map('string') | list }}
__glm_server_installs_driver: >-
  {{ __glm_server_host.is_ours or not (__glm_server_host.loaded_version or __glm_server_host.built.running) }}
# A new default is for new hosts. Replacing a driver stops the server, and may need a reboot.
__glm_server_driver_version: >-
  {{ __glm_server_host.built.running
     if __glm_server_host.built.running and 'glm_server_driver_version' not in hostvars[inventory_hostname]
     else __glm_server.driver_version }}
__glm_server_machine: "{{ 'sbsa' if ansible_facts.architecture == 'aarch64' else 'x86_64' }}"
__glm_server_no_subscription: |
  Types: deb
  URIs: {{ __glm_server.proxmox_repository }}
  Suites: {{ ansible_facts.distribution_release }}
  Components: pve-no-subscription
  {{ 'Signed-By: ' ~ __glm_server_host.proxmox_keyring if __glm_server_host.proxmox_keyring else '' }}
# A variable that the inventory sets to null is left out.
__glm_server_env: >-
  {{ {'NCCL_P2P_LEVEL': 'SYS', 'NCCL_IB_DISABLE': '1', 'NCCL_MIN_NCHANNELS': '8'} | combine(__glm_server.env)
     | dict2items | rejectattr('value', 'none') | items2dict }}
__glm_server_apt_install: [sh, -c, "{{ lookup('ansible.builtin.file', role_path ~ '/../common_apt/files/install.sh') }}", install.sh]
