---
- name: Stop where there is no guest to look into
  when: __glm_server_has_guest and not (__guest_container_result | default(__host_preflight_guest)).running
  block:
    - name: Say so
      ansible.builtin.debug:
        msg: The guest is not running yet. A whole run starts it, and installs the server into it.

    - name: End the run for this host
      ansible.builtin.meta: end_host

- name: Wait for the guest's network, and install Python there
  ansible.builtin.raw: >-
    for second in $(seq 60); do hostname -I | grep -qF . && break; sleep 1; done;
    test -x /usr/bin/python3 || { echo installing; dpkg --configure -a; apt-get -qq update &&
    DEBIAN_FRONTEND=noninteractive apt-get -qq -y install --no-install-recommends python3; }
  register: __guest_container_python
  changed_when: "'installing' in __guest_container_python.stdout"
  when: __glm_server_has_guest

- name: Learn the guest's system
  ansible.builtin.setup:
    gather_subset: ['!all']
