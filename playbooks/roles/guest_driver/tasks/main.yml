---
- name: Install the driver's libraries, at the version that the host has loaded
  ansible.builtin.import_role:
    name: common_nvidia
  vars:
    common_nvidia_version: "{{ __glm_server_host.loaded_version }}"
    common_nvidia_packages: >-
      {{ __glm_server.guest_driver_packages or (ansible_facts.distribution | glm_driver_packages(common_nvidia_version)).guest }}
