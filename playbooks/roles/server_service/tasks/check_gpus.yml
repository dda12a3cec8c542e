---
- name: Ask selftest what it would try, since most changes of arguments leave that as it is
  glm_run:
    argv: "{{ __server_service_as_its_user + ['selftest'] + __server_service_arguments + ['--dry-run'] }}"
    env: "{{ __glm_server_env | to_json }}"
  register: __server_service_miniature

- name: Look for an earlier pass of that, with this release, driver and environment
  ansible.builtin.stat:
    path: "{{ __server_service_pass }}"
  register: __server_service_passed

- name: Test the host and the kernels
  when: not __server_service_passed.stat.exists
  block:
    - name: Free the GPUs
      ansible.builtin.systemd_service:
        name: glm-server.service
        state: stopped
        daemon_reload: true

    - name: Run doctor and selftest as the service's user; this takes minutes
      glm_run:
        argv: "{{ __server_service_as_its_user + item }}"
        env: "{{ __glm_server_env | to_json }}"
      loop:
        - [doctor]
        - "{{ ['selftest'] + __server_service_arguments }}"
      register: __server_service_tests
      failed_when: false
      when: __server_service_tests.rc | default(0) == 0  # of the item before

    - name: Note the pass
      ansible.builtin.copy:
        content: "{{ __server_service_tests.results | map(attribute='stdout') | join('\n') }}\n"
        dest: "{{ __server_service_pass }}"
        mode: "0644"
      when: __server_service_tests.results | map(attribute='rc', default=1) | list == [0, 0]
