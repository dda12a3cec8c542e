---
- name: Make the folders
  ansible.builtin.file:
    path: "{{ item }}"
    state: directory
    mode: "0755"
  loop: [/etc/glm-server, "{{ __glm_server_root }}/generations"]

- name: Store the keys and the certificate, which a running server follows
  ansible.builtin.import_tasks: secrets.yml

- name: Ask for systemd's version
  ansible.builtin.command: systemctl --version  # noqa: command-instead-of-module
  register: __server_service_systemd
  changed_when: false
  check_mode: false

- name: Install the units and the alert
  ansible.builtin.template:
    src: "{{ item.key | basename }}.j2"
    dest: "{{ item.key }}"
    mode: "{{ item.value }}"
  loop: "{{ __server_service_files | dict2items }}"
  diff: "{{ ansible_diff_mode and item.key != '/etc/glm-server/alert' }}"  # it may hold a webhook
  loop_control:
    label: "{{ item.key }}"

# A generation is everything that a running server depends on. Its name is a hash of that.
- name: Name this generation
  ansible.builtin.set_fact:
    __server_service_generation: >-
      {{ __glm_server_root }}/generations/{{ ([
           lookup('ansible.builtin.template', 'serve.j2'), lookup('ansible.builtin.template', 'glm-server.service.j2'),
           __glm_server_host.loaded_version,
         ] | join | hash('sha256'))[:12] }}

- name: Write it
  ansible.builtin.template:
    src: serve.j2
    dest: "{{ __server_service_generation }}"
    owner: root
    group: "{{ omit if ansible_check_mode else 'glm-server' }}"
    mode: "0750"
  diff: false  # glm_server_env may hold tokens

- name: Switch to it
  ansible.builtin.include_tasks: switch.yml
  when: not ansible_check_mode
