---
- name: Stop the service
  ansible.builtin.systemd_service:
    name: glm-server.service
    state: stopped
    enabled: false
  register: __server_service_stop
  failed_when: __server_service_stop is failed and 'Could not find' not in __server_service_stop.msg

- name: Refuse to delete models
  ansible.builtin.assert:
    that: (__glm_server.models_dir ~ '/') is not match('(/opt|/var/lib)/glm-server/')
    fail_msg: The models lie inside what is removed. Move them, and change glm_server_models_dir.
    quiet: true

# The file module takes minutes over so many files.
- name: Remove its environments  # noqa: command-instead-of-module
  ansible.builtin.command:
    argv: [rm, -rf, --one-file-system, "{{ __glm_server_root }}"]
    removes: "{{ __glm_server_root }}"

- name: Remove its files
  ansible.builtin.file:
    path: "{{ item }}"
    state: absent
  loop: >-
    {{ __server_service_files | list
       + ['api-key', 'api-key-is-given', 'keys', 'tls.crt', 'tls.key'] | map('regex_replace', '^', '/etc/glm-server/') | list
       + ['/usr/local/bin/glm-server', '/usr/bin/glm-server',
          '/var/cache/glm-server.tar', '/var/lib/glm-server'] }}

- name: Remove its user
  ansible.builtin.user:
    name: glm-server
    state: absent

- name: Tell systemd
  ansible.builtin.systemd_service:
    daemon_reload: true
