---
- name: Install the server
  hosts: glm_servers
  gather_facts: false
  vars_files: [vars/in_guest.yml]
  pre_tasks:
    - name: Reach the place where the server runs
      ansible.builtin.import_role:
        name: glm_server_guest
        tasks_from: enter
      tags: [always]
  roles:
    - role: glm_server
      tags: [always]
    - role: glm_server_nvidia
      when: __glm_server_has_guest and __glm_server_uses_gpus
      vars:
        glm_server_nvidia_version: "{{ ansible_facts.glm_host.loaded_version }}"
        glm_server_nvidia_packages: "{{ glm_server_guest_driver_packages or __glm_server_packages.guest }}"
      tags: [driver, guest]
    - role: glm_server_environment
      tags: [environment, model, service]
    - role: glm_server_cluster
      when: glm_server_cluster_interface != ''
      tags: [environment, model, service]
    - role: glm_server_model
      tags: [environment, model, service]
    - role: glm_server_service
      tags: [environment, model, service]
