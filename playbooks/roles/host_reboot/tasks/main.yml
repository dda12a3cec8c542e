---
- name: Read the live values
  glm_host_facts:

- name: Reboot, as the inventory allows
  when: __glm_server.allow_reboot and __host_reboot_reasons | length > 0 and not ansible_check_mode
  block:
    - name: Reboot
      ansible.builtin.reboot:
        reboot_timeout: 1200

    - name: Wait for the driver
      ansible.builtin.systemd_service:
        name: glm-server-gpus.service
        state: started
      failed_when: false

    - name: Read the live values again
      glm_host_facts:

- name: Verify the live values
  ansible.builtin.assert:
    that: not __host_reboot_reasons
    fail_msg: >-
      {{ 'Even after a reboot' if __glm_server.allow_reboot else 'The host needs a reboot' }}:
      {{ __host_reboot_reasons | join('; ') }}.
      {{ 'See `journalctl -b -u glm-server-gpus` and `dmesg` on the host.' if __glm_server.allow_reboot
         else 'Reboot it and run this again, or set glm_server_allow_reboot.' }}
    quiet: true
  when: not ansible_check_mode
