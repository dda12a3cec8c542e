---
- name: Look for the kernel's headers
  glm_apt_probe:
    packages: "{{ __glm_server_host | glm_header_packages }}"
    sources: "{{ __glm_server_no_subscription if __glm_server_host.is_proxmox and __glm_server.proxmox_no_subscription else '' }}"
    env: "{{ __glm_server.install_env | to_json }}"
  register: __host_preflight_headers
  when: __glm_server_installs_driver

- name: Refuse a kernel that the driver cannot be built for
  ansible.builtin.assert:
    that: not __host_preflight_headers.missing
    fail_msg: "{{ ['Nothing was changed.', __host_preflight_cause ~ ' ' ~ __host_preflight_remedy] + __host_preflight_headers.complaints }}"
    quiet: true
  vars:
    __host_preflight_cause: The driver needs {{ __host_preflight_headers.missing | join(', ') }}, which no repository offers.
    __host_preflight_remedy: >-
      {{ 'Without a subscription, set glm_server_proxmox_no_subscription: true, and the playbook adds pve-no-subscription.'
         if __glm_server_host.is_proxmox and not __glm_server.proxmox_no_subscription
         else 'Check the network. If this kernel is too old for the repository, upgrade it and reboot.' }}
  when: __glm_server_installs_driver

- name: Check that the guest can have the host's driver version
  when:
    - __glm_server_has_guest and not __glm_server.guest_adopt and __host_preflight_system != ''
    - not __host_preflight_guest.exists or __host_preflight_version != __glm_server_host.loaded_version
  vars:
    __host_preflight_system: "{{ __glm_server.guest_image | glm_system_of_image }}"
  block:
    # The list is only read, so it needs no key.
    - name: Look for the guest's libraries
      glm_apt_probe:
        packages: >-
          {{ (__glm_server.guest_driver_packages or (__host_preflight_system | glm_driver_packages(__host_preflight_version)).guest)
             | map('regex_replace', '$', '=' ~ __host_preflight_version) | list + ['nvidia-driver-pinning-' ~ __host_preflight_version] }}
        sources: |
          Types: deb
          URIs: {{ __glm_server.driver_repository }}/{{ __host_preflight_system }}/{{ __glm_server_machine }}
          Suites: ./
          Trusted: yes
        alone: true
        env: "{{ __glm_server.install_env | to_json }}"
      register: __host_preflight_libraries

    - name: Refuse a driver that the guest cannot match
      ansible.builtin.assert:
        that: not __host_preflight_libraries.missing
        fail_msg: "{{ ['Nothing was changed.', __host_preflight_fault] + __host_preflight_libraries.complaints }}"
        quiet: true
      vars:
        __host_preflight_fault: >-
          The guest needs the host's exact driver, and NVIDIA's repository for {{ __host_preflight_system }} has no
          {{ __host_preflight_libraries.missing | join(', ') }}.
          {{ 'Choose another glm_server_driver_version.' if __glm_server_installs_driver
             else 'Remove that driver from the host, and the playbook installs its own.' }}
