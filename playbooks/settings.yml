---
# For a play inside the guest that has none before it. The way there depends on these.
- name: Read the inventory
  hosts: glm_servers
  gather_facts: false
  roles: [glm_server]
