---
- name: Look for packages that are missing or half installed
  ansible.builtin.command:
    argv: "{{ ['dpkg-query', '--show', '--showformat=${db:Status-Status}\\n'] + common_apt_packages }}"
    expand_argument_vars: false
  register: __common_apt_states
  check_mode: false
  changed_when: __common_apt_states.stdout_lines != ['installed'] * common_apt_packages | length
  failed_when: false

- name: Install {{ common_apt_packages | join(', ') }}  # noqa: no-handler
  glm_run:
    argv: "{{ __glm_server_apt_install + common_apt_packages }}"
    env: "{{ __glm_server.install_env | to_json }}"
  changed_when: true
  when: __common_apt_states is changed and not ansible_check_mode
