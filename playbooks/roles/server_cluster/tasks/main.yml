---
- name: Read the cluster interface's address
  ansible.builtin.command:
    argv: [ip, -json, "-4", address, show, dev, "{{ __glm_server.cluster_interface }}"]
  register: __server_cluster_shown
  changed_when: false
  failed_when: false
  check_mode: false

- name: Note it
  ansible.builtin.set_fact:
    __server_cluster_address: >-
      {{ (__server_cluster_shown.stdout or '[]') | from_json | map(attribute='addr_info')
         | flatten | map(attribute='local') | first | default('') }}

- name: Gather every host's
  vars:
    __server_cluster_addresses: >-
      {{ groups.glm_servers | map('extract', hostvars) | map(attribute='__server_cluster_address', default='') | list }}
  block:
    - name: Refuse a server that lacks a host
      ansible.builtin.assert:
        that: "'' not in __server_cluster_addresses"
        fail_msg: >-
          No IPv4 address is known on the cluster interface of
          {{ groups.glm_servers | zip(__server_cluster_addresses) | rejectattr('1') | map('first') | join(', ') }}.
          Set glm_server_cluster_interface for every host to an interface that has one, and run without --limit.
        quiet: true

    - name: Name them in the service's arguments
      ansible.builtin.set_fact:
        __server_cluster_arguments:
          - --hosts={{ __server_cluster_addresses | join(',') }}
          - --cluster-interface={{ __glm_server.cluster_interface }}
