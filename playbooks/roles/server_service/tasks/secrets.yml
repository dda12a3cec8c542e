---
- name: Note that the API key is the inventory's
  ansible.builtin.copy:
    content: "version 1: api-key is replaced when glm_server_api_key leaves the inventory.\n"
    dest: /etc/glm-server/api-key-is-given
    mode: "0644"
  when: __glm_server.api_key != ''

- name: Store the given API key
  ansible.builtin.copy:
    content: "{{ __glm_server.api_key }}\n"
    dest: /etc/glm-server/api-key
    mode: "0640"
  no_log: true
  diff: false
  when: __glm_server.api_key != ''

- name: Revoke an API key that the inventory no longer gives
  ansible.builtin.shell:
    cmd: "{{ __server_service_make_key }} && rm api-key-is-given"
    chdir: /etc/glm-server
    removes: /etc/glm-server/api-key-is-given
  when: __glm_server.api_key == ''

- name: Make an API key if there is none  # noqa: command-instead-of-shell
  ansible.builtin.shell:
    cmd: "{{ __server_service_make_key }}"
    chdir: /etc/glm-server
    creates: /etc/glm-server/api-key
  when: not ansible_check_mode

- name: Let the service read it
  ansible.builtin.file:
    path: /etc/glm-server/api-key
    group: glm-server
    mode: "0640"
  when: not ansible_check_mode

- name: Store the named keys
  ansible.builtin.template:
    src: keys.j2
    dest: /etc/glm-server/keys
    validate: "{{ __server_environment_release }}/glm-server keys list --api-key-file %s"
    group: "{{ omit if ansible_check_mode else 'glm-server' }}"
    mode: "0640"
  no_log: true
  diff: false

- name: Store the certificate and its key
  ansible.builtin.copy:
    src: "{{ item.value | expanduser | realpath }}"
    dest: /etc/glm-server/{{ item.key }}
    group: "{{ omit if ansible_check_mode else 'glm-server' }}"
    mode: "0640"
  loop: "{{ {'tls.crt': __glm_server.tls_cert, 'tls.key': __glm_server.tls_key} | dict2items }}"
  diff: false
  when: __glm_server.tls_cert != ''
