---
- name: Find the generation before this one
  ansible.builtin.script: previous.sh {{ __glm_server_root }}
  register: __server_service_links
  changed_when: false
  failed_when: false
  check_mode: false

- name: Leave out what sudo or a login script says
  ansible.builtin.set_fact:
    __server_service_both: "{{ __server_service_links.stdout_lines | default([]) | select('match', __glm_server_root) | list }}"

- name: Stop unless each host of this server has one
  ansible.builtin.assert:
    that: >-
      __glm_server_peers | map('extract', hostvars) | map(attribute='__server_service_both', default=[])
      | map('length') | unique | list == [2]
    fail_msg: Nothing was changed. No earlier generation has served here, so there is none to return to.
    quiet: true

- name: Return to it
  block:
    - name: Restart the service, and wait for the model to load
      ansible.builtin.script: activate.sh {{ __glm_server_root }} {{ __server_service_both[1] }}
  rescue:
    - name: Keep the cause
      ansible.builtin.set_fact:
        __server_service_cause: "{{ ansible_failed_result.stdout }}"

    - name: Start the newer one again
      ansible.builtin.script: activate.sh {{ __glm_server_root }} {{ __server_service_both[0] }}

    - name: Report the failure
      ansible.builtin.fail:
        msg: |
          The earlier generation failed, and the newer one serves again:
          {{ __server_service_cause }}

- name: Mark it as good
  ansible.builtin.script: keep.sh {{ __glm_server_root }} {{ __server_service_both[1] }}

- name: Say so
  ansible.builtin.debug:
    msg: The generation before serves again. The next run of site.yml returns to what the inventory and the checkout say.
  when: not ansible_check_mode
