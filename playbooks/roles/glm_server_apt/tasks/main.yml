---
- name: Look for packages that are missing or half installed
  ansible.builtin.command:
    argv: "{{ ['dpkg-query', '--show', '--showformat=${db:Status-Status}\\n'] + glm_server_apt_packages }}"
    expand_argument_vars: false
  register: __glm_server_apt_states
  check_mode: false
  changed_when: __glm_server_apt_states.stdout_lines != ['installed'] * glm_server_apt_packages | length
  failed_when: false

- name: Install {{ glm_server_apt_packages | join(', ') }}  # noqa: no-handler
  ansible.builtin.script:
    cmd: "install.sh {{ glm_server_apt_packages | map('quote') | join(' ') }}"
  environment: "{{ glm_server_install_env }}"
  when: __glm_server_apt_states is changed and not ansible_check_mode
