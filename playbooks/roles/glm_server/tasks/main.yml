---
# Every other role reads __glm_server, and none the inventory's variables.
- name: Read the inventory's variables
  ansible.builtin.set_fact:
    __glm_server: >-
      {{ dict(__glm_server_options | zip(query('ansible.builtin.vars', *__glm_server_options)))
         | glm_typed_settings(__glm_server_options) }}
  vars:
    __glm_server_options: >-
      {{ (lookup('ansible.builtin.file', role_path ~ '/meta/argument_specs.yml') | from_yaml).argument_specs.main.options }}
  no_log: true
