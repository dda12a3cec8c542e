---
- name: List the installed packages
  ansible.builtin.command:
    argv: [dpkg-query, --show, '--showformat=${db:Status-Status} ${Package} ${Version}\n', '*nvidia*', '*cuda*']
    expand_argument_vars: false
  register: __common_nvidia_listing
  check_mode: false
  changed_when: __common_nvidia_listing.stdout_lines | select('match', __common_nvidia_pattern) | list
    | length < common_nvidia_packages | length
  failed_when: false
  vars:
    __common_nvidia_pattern: >-
      installed ({{ common_nvidia_packages | join('|') }}) (\d+:)?{{ common_nvidia_version | regex_escape }}-

- name: Move to version {{ common_nvidia_version }}  # noqa: no-handler
  when: __common_nvidia_listing is changed and not ansible_check_mode
  environment: "{{ glm_server_install_env }}"
  vars:
    __common_nvidia_pin: nvidia-driver-pinning-{{ common_nvidia_version }}
    __common_nvidia_installed: "{{ __common_nvidia_listing.stdout_lines | select('match', 'installed ') | map('split') | map(attribute=1) }}"
    __common_nvidia_install: "{{ role_path }}/../common_apt/files/install.sh"
  block:
    - name: Fetch the key and address of NVIDIA's repository
      ansible.builtin.get_url:
        url: "{{ glm_server_driver_repository }}/{{ __common_nvidia_system }}/{{ __glm_server_machine }}/cuda-keyring_1.1-1_all.deb"
        dest: /var/cache/cuda-keyring.deb
        mode: "0644"
      vars:
        __common_nvidia_system: >-
          {{ 'debian' ~ ansible_facts.distribution_major_version if ansible_facts.distribution == 'Debian'
             else 'ubuntu' ~ ansible_facts.distribution_version | replace('.', '') }}

    - name: Add that repository
      ansible.builtin.script: "{{ __common_nvidia_install | quote }} /var/cache/cuda-keyring.deb"
      when: "'cuda-keyring' not in __common_nvidia_installed"

    # apt reads a pin only in a later run. A trailing minus removes a package.
    - name: Pin the version
      ansible.builtin.script: >-
        {{ __common_nvidia_install | quote }} --purge {{ __common_nvidia_pin }}
        {{ __common_nvidia_installed | select('match', 'nvidia-driver-pinning-') | reject('eq', __common_nvidia_pin)
           | map('regex_replace', '$', '-') | join(' ') }}

    - name: Install the packages
      ansible.builtin.script: "{{ __common_nvidia_install | quote }} {{ common_nvidia_packages | map('quote') | join(' ') }}"
  rescue:
    - name: Say what could not be installed
      ansible.builtin.fail:
        msg: |
          Version {{ common_nvidia_version }} of {{ common_nvidia_packages | join(', ') }} could not be installed.
          Use a driver that {{ glm_server_driver_repository }} offers for {{ ansible_facts.distribution }} {{ ansible_facts.distribution_version }}.
          {{ ansible_failed_result.stdout | default('') or ansible_failed_result.msg }}

- name: Hold them, so that no upgrade parts the host's version from the guest's
  ansible.builtin.command:
    argv: "{{ ['apt-mark', 'hold'] + common_nvidia_packages }}"
  environment:
    LC_ALL: C
  register: __common_nvidia_hold
  changed_when: __common_nvidia_hold.stdout_lines | reject('search', 'already') | list | length > 0
