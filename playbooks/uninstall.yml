---
- name: Check the inventory
  ansible.builtin.import_playbook: inventory.yml

- name: Remove the guest that the playbook created; the models and the driver stay
  hosts: glm_servers
  become: true
  gather_facts: false
  roles: [glm_server]
  tasks:
    - name: Remove the guest
      glm_guest:
        platform: "{{ glm_server_platform }}"
        name: "{{ __glm_server_guest }}"
        adopt: "{{ __glm_server.guest_adopt }}"
        state: absent
      register: __guest_container_result
      when: __glm_server_has_guest

- name: Remove the server from bare metal, or from an adopted guest
  hosts: glm_servers
  gather_facts: false
  vars_files: [vars/in_guest.yml]
  roles: [glm_server]
  tasks:
    - name: Remove the service, its environments and its key
      ansible.builtin.include_role:
        name: server_service
        tasks_from: remove
      when: not __glm_server_has_guest or __guest_container_result.running
