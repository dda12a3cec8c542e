---
- name: Read the inventory
  ansible.builtin.import_playbook: settings.yml

- name: Show the service's status or log
  hosts: glm_servers
  gather_facts: false
  vars_files: [vars/in_guest.yml]
  roles: [glm_server]
  tasks:
    - name: Ask systemd
      ansible.builtin.command:
        argv: >-
          {{ ['journalctl', '--no-pager', '--unit=glm-server', '--lines=' ~ lines]
             if lines is defined else ['systemctl', '--no-pager', '--full', 'status', 'glm-server'] }}
      register: shown
      changed_when: false
      failed_when: shown.rc not in [0, 3]

    - name: Print its answer
      ansible.builtin.debug:
        msg: "{{ shown.stdout }}"
      failed_when: shown.rc != 0
