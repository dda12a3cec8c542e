---
# An environment holds the locked and patched dependencies; a release holds this project alone.
# Neither changes once it is built, so the live ones are never touched.
- name: Pack this checkout
  ansible.builtin.set_fact:
    __server_environment_bundle: "{{ lookup('glm_bundle') }}"

- name: Name its folders
  ansible.builtin.set_fact:
    __server_environment_venv: "{{ __glm_server_root }}/environments/{{ __server_environment_bundle.environment }}"
    __server_environment_release: "{{ __glm_server_root }}/releases/{{ __server_environment_bundle.release }}"

- name: Install Python, and the compiler that kernels are built with at run time
  ansible.builtin.include_role:
    name: common_apt
  vars:
    common_apt_packages: [python3-venv, python3-dev, build-essential, ca-certificates]

- name: Create the service's user
  ansible.builtin.user:
    name: glm-server
    system: true
    home: /var/lib/glm-server
    shell: /usr/sbin/nologin

- name: Look for this release
  ansible.builtin.stat:
    path: "{{ __server_environment_release }}/glm-server"
  register: __server_environment_built
  changed_when: not __server_environment_built.stat.exists

- name: Build it
  when: not __server_environment_built.stat.exists and not ansible_check_mode
  block:
    - name: Send the source
      ansible.builtin.copy:
        src: "{{ __server_environment_bundle.archive }}"
        dest: /var/cache/glm-server.tar
        mode: "0644"

    - name: Install the locked dependencies, the patches and the project; a first run takes minutes
      glm_run:
        argv: >-
          {{ ['sh', '-c', lookup('ansible.builtin.file', 'build.sh'), 'build.sh',
              __glm_server_root, __server_environment_venv, __server_environment_release] }}
        env: "{{ __glm_server.install_env | to_json }}"
      changed_when: true
