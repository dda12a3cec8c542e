---
- name: Check the inventory
  ansible.builtin.import_playbook: inventory.yml

- name: Read the inventory
  ansible.builtin.import_playbook: settings.yml

- name: Return to the generation that served before this one
  hosts: glm_servers
  gather_facts: false
  vars_files: [vars/in_guest.yml]
  roles: [glm_server]
  tasks:
    - name: Switch back
      ansible.builtin.include_role:
        name: server_service
        tasks_from: rollback
