---
# With these, a play runs inside the guest, by way of its host. On bare metal they change nothing.
__host_connection: "{{ hostvars[inventory_hostname].ansible_connection | default('ssh') }}"
ansible_connection: "{{ 'glm_attach' if __glm_server_has_guest else __host_connection }}"
ansible_become: "{{ not __glm_server_has_guest }}"
ansible_remote_tmp: "{{ '/root' if __glm_server_has_guest else '~' }}/.ansible/tmp"
