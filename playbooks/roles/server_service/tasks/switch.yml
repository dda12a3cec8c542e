---
# `current` is what the unit runs, and `good` the last generation that gave the right answer.
- name: Leave the old server be if one of its hosts has failed
  ansible.builtin.assert:
    that: __glm_server_peers is subset ansible_play_hosts
    fail_msg: Nothing was switched, because of {{ __glm_server_peers | difference(ansible_play_hosts) | join(', ') }}.
    quiet: true

- name: Read the links, and the service's state
  ansible.builtin.shell:  # noqa: command-instead-of-module
    cmd: readlink current; echo good=$(readlink good); systemctl is-active glm-server.service
    chdir: "{{ __glm_server_root }}"
  register: __server_service_before
  changed_when: false
  failed_when: false

- name: Start the new generation
  when: __server_service_before.stdout_lines != [__server_service_generation, 'good=' ~ __server_service_generation, 'active']
  block:
    - name: Check the GPUs with this release, which stops the old one
      ansible.builtin.include_tasks: check_gpus.yml
      when: __glm_server_uses_gpus and __glm_server.check_gpus

    - name: Stop at a failed check, on each host of this server
      ansible.builtin.assert:
        that: __server_service_faults == []
        fail_msg: "{{ __server_service_faults | map(attribute='stdout') | join('\n') }}"
        quiet: true
      vars:
        __server_service_faults: >-
          {{ __glm_server_peers | map('extract', hostvars) | map(attribute='__server_service_tests.results', default=[])
             | flatten | selectattr('rc', 'defined') | rejectattr('rc', 'eq', 0) | list }}

    - name: Restart the service, and wait for the model to load
      ansible.builtin.script: activate.sh {{ __glm_server_root }} {{ __server_service_generation }}

    - name: Check its answer
      glm_run:
        argv: "{{ __server_service_ask }}"
      register: __server_service_trial
      failed_when: false
      when: __glm_server_has_api

    - name: Stop at a wrong answer, on each host of this server
      ansible.builtin.assert:
        that: __server_service_verdict.rc | default(0) == 0
        fail_msg: "{{ __server_service_verdict.stdout | default('') or __server_service_verdict.msg | default('') }}"
        quiet: true
      vars:
        __server_service_verdict: "{{ hostvars[__glm_server_peers[0]].__server_service_trial | default({}) }}"
  rescue:
    - name: Keep the cause
      ansible.builtin.set_fact:
        __server_service_cause: "{{ ansible_failed_result.stdout | default('') or ansible_failed_result.msg }}"
        __server_service_good: >-
          {{ __server_service_before.stdout | regex_findall('good=(.*)') | reject('eq', __server_service_generation) | join }}

    - name: Roll back
      ansible.builtin.script: activate.sh {{ __glm_server_root }} {{ __server_service_good }}
      when: __server_service_good != ''

    - name: Report the failure
      ansible.builtin.fail:
        msg: |
          The new setup failed{{ ', and the one before serves again' if __server_service_good else '' }}:
          {{ __server_service_cause }}

- name: Mark it as good, and delete all but it and the one before
  ansible.builtin.script: keep.sh {{ __glm_server_root }} {{ __server_service_generation }}
  when: "'good=' ~ __server_service_generation not in __server_service_before.stdout_lines"

- name: Install the glm-server command
  ansible.builtin.template:
    src: glm-server.j2
    dest: /usr/local/bin/glm-server
    mode: "0755"

- name: Put it on the path of `pct exec` too
  ansible.builtin.file:
    src: /usr/local/bin/glm-server
    dest: /usr/bin/glm-server
    state: link

- name: Show that it serves
  ansible.builtin.include_tasks: show.yml
  when: __glm_server_has_api
