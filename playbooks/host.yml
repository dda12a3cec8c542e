---
- name: Prepare the host
  hosts: glm_servers
  become: true
  gather_subset: ['!all', hardware]
  roles:
    - role: glm_server
      tags: [always]
    - role: glm_server_preflight
      tags: [always, preflight]
    - role: glm_server_driver
      when: __glm_server_uses_gpus
      tags: [driver]
    - role: glm_server_uvm
      when: __glm_server_uses_gpus
      tags: [uvm]
    - role: glm_server_reboot
      when: __glm_server_uses_gpus
      tags: [driver, uvm]
    - role: glm_server_guest
      when: __glm_server_has_guest
      tags: [guest]
