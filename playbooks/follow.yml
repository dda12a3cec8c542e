---
# Ansible shows a command's output only at its end, so `just logs -f` runs what this writes.
- name: Write the command that follows the service's log
  hosts: glm_servers
  gather_facts: false
  roles: [glm_server]
  vars:
    __follow: >-
      $([ "$(id -u)" = 0 ] || echo sudo -n)
      {{ (__glm_server_attach + ['journalctl', '--follow', '--unit=glm-server', '--lines=' ~ lines]) | map('quote') | join(' ') }}
    __ssh: >-
      ssh -tt
      {{ '-l ' ~ ansible_user | quote if ansible_user is defined else '' }}
      {{ '-p ' ~ ansible_port | quote if ansible_port is defined else '' }}
      {{ '-i ' ~ ansible_ssh_private_key_file | quote if ansible_ssh_private_key_file is defined else '' }}
      {{ ansible_ssh_common_args | default('') }} {{ ansible_ssh_extra_args | default('') }}
      {{ ansible_host | default(inventory_hostname) | quote }}
  tasks:
    - name: Compose it
      ansible.builtin.set_fact:
        __command: "exec {{ 'sh -c' if ansible_connection | default('ssh') is search('local$') else __ssh }} {{ __follow | quote }}"

    - name: Write the first host's  # noqa: run-once[task]
      ansible.builtin.copy:
        content: "{{ __command }}\n"
        dest: "{{ script }}"
        mode: "0600"
      delegate_to: localhost
      run_once: true
