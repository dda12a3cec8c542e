---
- name: Check that the inventory names a host
  hosts: localhost
  gather_facts: false
  tags: [always]
  tasks:
    - name: Say how to begin
      ansible.builtin.fail:
        msg: >-
          Nothing was changed, because the group glm_servers holds no host. Copy
          inventory/proxmox.example.yml, lxc.example.yml or metal.example.yml to
          inventory/hosts.yml, fill it in, and run this again.
      when: not groups.glm_servers | default([])
