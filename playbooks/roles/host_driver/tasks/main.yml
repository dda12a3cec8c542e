---
- name: Make the folder for settings
  ansible.builtin.file:
    path: /etc/glm-server
    state: directory
    mode: "0755"

- name: Install the driver
  ansible.builtin.include_tasks: install.yml
  when: __glm_server_installs_driver

- name: Look at what is built
  glm_host_facts:

- name: Check that the kernel which boots next has the driver
  ansible.builtin.assert:
    that:
      - __glm_server_host.built.next != ''
      - __glm_server_host.built.next == __glm_server_driver_version or not __glm_server_host.is_ours
    fail_msg: >-
      The driver is not built for {{ __glm_server_host.kernels.next }}, which boots next, so do not reboot.
      `dkms autoinstall -k {{ __glm_server_host.kernels.next }}` shows why. Raise glm_server_driver_version, or
      pin the running kernel.
    quiet: true
  when: not ansible_check_mode

- name: Install the unit that makes the device nodes before any guest starts
  ansible.builtin.template:
    src: glm-server-gpus.service.j2
    dest: /etc/systemd/system/glm-server-gpus.service
    mode: "0644"
  register: __host_driver_unit

- name: Enable it, and persistenced
  ansible.builtin.systemd_service:
    name: "{{ item }}"
    enabled: true
    daemon_reload: true
  loop: [glm-server-gpus.service, nvidia-persistenced.service]
  register: __host_driver_enabled
  # Someone else's driver may come without persistenced.
  failed_when: __host_driver_enabled is failed and (__glm_server_host.is_ours or 'glm' in item)
  when: not ansible_check_mode

- name: Replace the loaded driver, if only our service uses it
  ansible.builtin.script:
    cmd: "unload.sh {{ __glm_server_attach | map('quote') | join(' ') }}"
  register: __host_driver_unload
  failed_when: false
  changed_when: __host_driver_unload.rc | default(0) == 0
  when: __glm_server_host.loaded_version not in ['', __glm_server_host.built.running]

- name: Apply a changed power limit  # noqa: no-handler
  ansible.builtin.systemd_service:
    name: glm-server-gpus.service
    state: stopped
  when: __host_driver_unit is changed and not ansible_check_mode
