---
- name: Store the given API key
  ansible.builtin.copy:
    content: "{{ glm_server_api_key }}\n"
    dest: /etc/glm-server/api-key
    mode: "0640"
  no_log: true
  diff: false
  when: glm_server_api_key | string != ''

- name: Make an API key if there is none
  ansible.builtin.shell:
    cmd: umask 077 && python3 -c 'import secrets; print(secrets.token_hex(24))' >key.new && mv key.new api-key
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
  loop: "{{ {'tls.crt': glm_server_tls_cert, 'tls.key': glm_server_tls_key} | dict2items }}"
  diff: false
  when: glm_server_tls_cert != ''
