---
- name: Refuse a misspelt variable
  ansible.builtin.assert:
    that: not __host_preflight_unknown
    fail_msg: >-
      {{ __host_preflight_unknown | join(', ') }}: no such variable.
      playbooks/roles/glm_server/meta/argument_specs.yml lists them all.
    quiet: true
  vars:
    __host_preflight_unknown: >-
      {{ query('ansible.builtin.varnames', '^glm_server_')
         | difference((lookup('ansible.builtin.file', role_path ~ '/../glm_server/meta/argument_specs.yml')
                       | from_yaml).argument_specs.main.options | list) }}

- name: Look at the cards, the driver and the disk
  glm_host_facts:
    disk_path: "{{ '/var/lib/lxc' if glm_server_platform == 'lxc' else __glm_server_root }}"
    links: "{{ [__glm_server.model, __glm_server.models_dir, __glm_server_pulled] }}"

- name: Refuse what cannot work
  ansible.builtin.assert:
    that: not __host_preflight_faults
    fail_msg: "{{ ['Nothing was changed.'] + __host_preflight_faults }}"
    quiet: true
  vars:
    __host_preflight_names: "{{ query('ansible.builtin.varnames', '^glm_server_') }}"
    __host_preflight_variables: "{{ dict(__host_preflight_names | zip(query('ansible.builtin.vars', *__host_preflight_names))) }}"
    __host_preflight_faults: "{{ __glm_server | glm_faults(ansible_facts) + __host_preflight_variables | glm_secret_faults }}"

- name: Refuse a container that is someone else's
  glm_guest:
    platform: "{{ glm_server_platform }}"
    name: "{{ __glm_server_guest }}"
    adopt: "{{ __glm_server.guest_adopt }}"
    state: queried
  register: __host_preflight_guest
  when: __glm_server_has_guest

- name: Look for a local model
  ansible.builtin.stat:
    path: "{{ __glm_server.model }}"
    get_checksum: false
  register: __host_preflight_model
  when: __glm_server.model.startswith('/')

- name: Refuse a local model that is not there
  ansible.builtin.assert:
    that: __host_preflight_model.stat.exists
    fail_msg: "Nothing was changed. {{ __glm_server.model }}: no such file on the host. Check glm_server_model."
    quiet: true
  when: __glm_server.model.startswith('/')

- name: Look for the driver's packages
  ansible.builtin.include_tasks: packages.yml
  when: __glm_server_uses_gpus

- name: Warn of a driver with known flaws
  ansible.builtin.debug:
    msg: >-
      WARNING: the driver {{ __host_preflight_version }} is older than 595.91.07, in which NVIDIA fixed flaws that let
      a program gain privileges on the host. {{ 'Set glm_server_driver_version to that or later, which stops the server for the upgrade.'
      if __glm_server_installs_driver else 'Upgrade it, and run this again.' }}
  when: __glm_server_uses_gpus and __host_preflight_version is version('595.91.07', '<')

# At first glm_server_env replaced the defaults, so leaving this out turned InfiniBand on.
- name: Warn that InfiniBand is off
  ansible.builtin.debug:
    msg: "WARNING: NCCL will not use InfiniBand. To allow it, add `NCCL_IB_DISABLE: null` to glm_server_env."
  when: __glm_server.cluster_interface != '' and __glm_server.env != {} and 'NCCL_IB_DISABLE' not in __glm_server.env
