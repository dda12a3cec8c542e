---
- name: Install the server
  hosts: glm_servers
  gather_facts: false
  vars_files: [vars/in_guest.yml]
  pre_tasks:
    - name: Reach the place where the server runs
      ansible.builtin.import_role:
        name: guest_container
        tasks_from: enter
      tags: [always]
  roles:
    - role: glm_server
      tags: [always]
    - role: guest_driver
      when: __glm_server_has_guest and __glm_server_uses_gpus
      tags: [driver, guest]
    - role: server_environment
      tags: [environment, model, service]
    - role: server_cluster
      when: __glm_server.cluster_interface != ''
      tags: [environment, model, service]
    - role: server_model
      tags: [environment, model, service]
    - role: server_service
      tags: [environment, model, service]
