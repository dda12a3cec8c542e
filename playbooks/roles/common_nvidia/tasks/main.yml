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
  module_defaults:
    glm_run:
      env: "{{ __glm_server.install_env | to_json }}"
  vars:
    __common_nvidia_pin: nvidia-driver-pinning-{{ common_nvidia_version }}
    __common_nvidia_installed: "{{ __common_nvidia_listing.stdout_lines | select('match', 'installed ') | map('split') | map(attribute=1) }}"
  block:
    - name: Fetch the key and address of NVIDIA's repository
      glm_run:
        argv:
          - python3
          - -c
          - import sys, urllib.request; urllib.request.urlretrieve(*sys.argv[1:])
          - "{{ __glm_server.driver_repository }}/{{ __common_nvidia_system }}/{{ __glm_server_machine }}/cuda-keyring_1.1-1_all.deb"
          - /var/cache/cuda-keyring.deb
      changed_when: true
      vars:
        __common_nvidia_system: >-
          {{ 'debian' ~ ansible_facts.distribution_major_version if ansible_facts.distribution == 'Debian'
             else 'ubuntu' ~ ansible_facts.distribution_version | replace('.', '') }}

    - name: Add that repository
      glm_run:
        argv: "{{ __glm_server_apt_install + ['/var/cache/cuda-keyring.deb'] }}"
      changed_when: true
      when: "'cuda-keyring' not in __common_nvidia_installed"

    # apt reads a pin only in a later run. A trailing minus removes a package.
    - name: Pin the version
      glm_run:
        argv: >-
          {{ __glm_server_apt_install + ['--purge', __common_nvidia_pin]
             + __common_nvidia_installed | select('match', 'nvidia-driver-pinning-') | reject('eq', __common_nvidia_pin)
               | map('regex_replace', '$', '-') | list }}
      changed_when: true

    - name: Install the packages
      glm_run:
        argv: "{{ __glm_server_apt_install + common_nvidia_packages }}"
      changed_when: true
  rescue:
    - name: Say what could not be installed
      ansible.builtin.fail:
        msg: |
          Version {{ common_nvidia_version }} of {{ common_nvidia_packages | join(', ') }} could not be installed.
          Use a driver that {{ __glm_server.driver_repository }} offers for {{ ansible_facts.distribution }} {{ ansible_facts.distribution_version }}.
          {{ ansible_failed_result.msg }}

- name: Hold them, so that no upgrade parts the host's version from the guest's
  ansible.builtin.command:
    argv: "{{ ['apt-mark', 'hold'] + common_nvidia_packages }}"
  environment:
    LC_ALL: C
  register: __common_nvidia_hold
  changed_when: __common_nvidia_hold.stdout_lines | reject('search', 'already') | list | length > 0
