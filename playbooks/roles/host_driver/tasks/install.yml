---
- name: Mark the driver as ours, before an interruption could make it look like someone else's
  ansible.builtin.copy:
    content: "The NVIDIA driver is installed and upgraded by glm-server's playbook.\n"
    dest: /etc/glm-server/driver-is-managed
    mode: "0644"

- name: Keep the free drivers off the cards
  ansible.builtin.copy:
    content: |
      blacklist nouveau
      blacklist nova_core
    dest: /etc/modprobe.d/glm-server-blacklist.conf
    mode: "0644"

- name: Add Proxmox's repository for hosts with no subscription
  ansible.builtin.copy:
    content: "{{ __glm_server_no_subscription }}"
    dest: /etc/apt/sources.list.d/glm-server-proxmox.sources
    mode: "0644"
  when: __host_preflight_headers.needs_sources | default(false)

- name: Install dkms, and headers for this kernel and later ones
  ansible.builtin.include_role:
    name: common_apt
  vars:
    common_apt_packages: "{{ ['dkms'] + __glm_server_host | glm_header_packages }}"

- name: Install NVIDIA's packages
  ansible.builtin.include_role:
    name: common_nvidia
  vars:
    common_nvidia_version: "{{ __glm_server_driver_version }}"
    common_nvidia_packages: "{{ __glm_server.driver_packages or (ansible_facts.distribution | glm_driver_packages(__glm_server_driver_version)).host }}"

- name: Look at what dkms built
  glm_host_facts:

- name: Build it for the kernels that lack it
  ansible.builtin.command:
    argv: [dkms, autoinstall, -k, "{{ __glm_server_host.kernels[item] }}"]
  loop: [running, next]
  when: __glm_server_host.built[item] != __glm_server_driver_version
  changed_when: true
  failed_when: false  # the check that follows explains a failure

- name: Put the blacklist into the initramfs
  ansible.builtin.shell:
    cmd: update-initramfs -u -k all && touch /etc/glm-server/initramfs-is-updated
    creates: /etc/glm-server/initramfs-is-updated
