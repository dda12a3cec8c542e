---
- name: Look for an earlier pass with this release, driver and options
  ansible.builtin.stat:
    path: "{{ __glm_server_service_pass }}"
  register: __glm_server_service_passed

- name: Test the host and the kernels
  when: not __glm_server_service_passed.stat.exists
  block:
    - name: Free the GPUs
      ansible.builtin.systemd_service:
        name: glm-server.service
        state: stopped
        daemon_reload: true

    - name: Run doctor and selftest as the service's user; this takes minutes
      glm_run:
        argv: "{{ ['runuser', '-u', 'glm-server', '--', __glm_server_environment_release ~ '/glm-server'] + item }}"
        env: "{{ glm_server_env }}"
      loop:
        - [doctor]
        - "{{ ['selftest'] + __glm_server_service_options }}"
      register: __glm_server_service_tests
      failed_when: false

    - name: Stop at a failure
      ansible.builtin.assert:
        that: __glm_server_service_tests.results | rejectattr('rc', 'eq', 0) | list == []
        fail_msg: "{{ __glm_server_service_tests.results | map(attribute='stdout') | join('\n') }}"
        quiet: true

    - name: Note the pass
      ansible.builtin.copy:
        content: "{{ __glm_server_service_tests.results | map(attribute='stdout') | join('\n') }}\n"
        dest: "{{ __glm_server_service_pass }}"
        mode: "0644"
