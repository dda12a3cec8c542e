---
- name: Check the inventory
  ansible.builtin.import_playbook: playbooks/inventory.yml

- name: Prepare the host
  ansible.builtin.import_playbook: playbooks/host.yml

- name: Install the server
  ansible.builtin.import_playbook: playbooks/server.yml
