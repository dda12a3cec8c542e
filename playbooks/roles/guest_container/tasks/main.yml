---
- name: Install LXC
  ansible.builtin.include_role:
    name: common_apt
  vars:
    common_apt_packages: [lxc, uidmap, wget, xz-utils, apparmor, dnsmasq-base]
  when: glm_server_platform == 'lxc'

# Only where they are missing: a folder that holds someone's models keeps its owner and mode.
- name: Make the models' folders; the guest's root downloads into the second
  ansible.builtin.command:
    argv: [install, -d, -m, "755", -o, "{{ item.owner }}", "{{ item.path }}"]
    creates: "{{ item.path | regex_replace('([*?[])', '[\\1]') }}"
    expand_argument_vars: false
  loop:
    - { path: "{{ __glm_server.models_dir }}", owner: "0" }
    - { path: "{{ __glm_server_pulled }}", owner: "100000" }

- name: Run the guest
  glm_guest:
    platform: "{{ glm_server_platform }}"
    name: "{{ __glm_server_guest }}"
    adopt: "{{ __glm_server.guest_adopt }}"
    settings:
      devices: >-
        {{ (__glm_server.gpus | map('string') | map('regex_replace', '^', '/dev/nvidia') | list or __glm_server_host.gpu_nodes)
           + ['/dev/nvidiactl', '/dev/nvidia-uvm', '/dev/nvidia-uvm-tools'] if __glm_server_uses_gpus else [] }}
      mounts: "{{ {__glm_server.models_dir: 'ro', __glm_server_pulled: 'rw'} }}"
      hostname: "{{ __glm_server.guest_name }}"
      image: "{{ __glm_server.guest_image }}"
      bridge: "{{ __glm_server.guest_bridge }}"
      address: "{{ __glm_server.guest_address }}"
      gateway: "{{ __glm_server.guest_gateway }}"
      dns: "{{ __glm_server.guest_dns }}"
      storage: "{{ __glm_server.guest_storage }}"
      disk_gib: "{{ __glm_server.guest_disk_gib }}"
      memory_mib: "{{ __glm_server.guest_memory_gib | glm_guest_memory_mib(__glm_server.arguments, ansible_facts.memtotal_mb) }}"
      memlock: "{{ __glm_server.guest_memlock }}"
      limits_memory: "{{ __glm_server.guest_memory_gib > 0 }}"
  register: __guest_container_result
