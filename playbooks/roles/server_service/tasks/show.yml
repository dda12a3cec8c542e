---
- name: Ask the model a question
  glm_run:
    argv: "{{ __server_service_ask }}"
  register: __server_service_answer

- name: Read the addresses
  ansible.builtin.command: hostname -I
  register: __server_service_addresses
  changed_when: false

- name: Say where it is
  ansible.builtin.debug:
    msg: |
      {{ __server_service_answer.stdout }}
      Address: {{ __server_service_scheme }}://{{ __server_service_address }}:{{ __glm_server.port }}/v1
      API key, on the host: {{ (__glm_server_attach + ['cat', '/etc/glm-server/api-key']) | join(' ') }}

- name: Warn of keys in the clear
  ansible.builtin.debug:
    msg: >-
      WARNING: the server has no TLS, so keys and prompts cross the network in the clear.
      Set glm_server_tls_cert and glm_server_tls_key, unless a VPN or a proxy protects them.
  when: __glm_server.tls_cert == '' and __glm_server.host is not match('127\.|::1$|localhost$')
