---
- name: Prepare the host
  hosts: glm_servers
  become: true
  gather_subset: ['!all', hardware]
  roles:
    - role: glm_server
      tags: [always]
    - role: host_preflight
      tags: [always, preflight]
    - role: host_driver
      when: __glm_server_uses_gpus
      tags: [driver]
    # Before host_uvm loads the driver.
    - role: host_pci
      when: __glm_server_uses_gpus
      tags: [uvm]
    - role: host_uvm
      when: __glm_server_uses_gpus
      tags: [uvm]
    - role: host_reboot
      when: __glm_server_uses_gpus
      tags: [driver, uvm]
    - role: guest_container
      when: __glm_server_has_guest
      tags: [guest]
