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
    - { path: "{{ glm_server_models_dir }}", owner: "0" }
    - { path: "{{ __glm_server_pulled }}", owner: "100000" }

- name: Run the guest
  glm_guest:
    platform: "{{ glm_server_platform }}"
    name: "{{ __glm_server_guest }}"
    adopt: "{{ glm_server_guest_adopt }}"
    settings:
      devices: >-
        {{ (glm_server_gpus | map('string') | map('regex_replace', '^', '/dev/nvidia') | list or __glm_server_host.gpu_nodes)
           + ['/dev/nvidiactl', '/dev/nvidia-uvm', '/dev/nvidia-uvm-tools'] if __glm_server_uses_gpus else [] }}
      mounts: "{{ {glm_server_models_dir: 'ro', __glm_server_pulled: 'rw'} }}"
      hostname: "{{ glm_server_guest_name }}"
      image: "{{ glm_server_guest_image }}"
      bridge: "{{ glm_server_guest_bridge }}"
      address: "{{ glm_server_guest_address }}"
      gateway: "{{ glm_server_guest_gateway }}"
      dns: "{{ glm_server_guest_dns }}"
      storage: "{{ glm_server_guest_storage }}"
      disk_gib: "{{ glm_server_guest_disk_gib | int }}"
      memory_mib: "{{ glm_server_guest_memory_gib | glm_guest_memory_mib(glm_server_arguments, ansible_facts.memtotal_mb) }}"
      memlock: "{{ glm_server_guest_memlock | string }}"
      limits_memory: "{{ glm_server_guest_memory_gib | int > 0 }}"
  register: __guest_container_result
