---
- name: Set the modules' options
  ansible.builtin.template:
    src: modprobe.conf.j2
    dest: /etc/modprobe.d/glm-server.conf
    mode: "0644"

- name: Read the live values
  glm_host_facts:

- name: Unload nvidia_uvm, if it is idle
  ansible.builtin.shell: modprobe -r nvidia_uvm && systemctl stop glm-server-gpus.service  # noqa: command-instead-of-module
  register: __host_uvm_unload
  failed_when: false
  changed_when: __host_uvm_unload.rc == 0
  when: not __glm_server_host.hmm_is_off

- name: Load the driver, and make its nodes
  ansible.builtin.systemd_service:
    name: glm-server-gpus.service
    state: started
  failed_when: false  # nouveau may hold the cards; the live values decide next
  when: not ansible_check_mode
