---
- name: Set the IOMMU's mode
  ansible.builtin.script:
    cmd: "iommu.sh {{ 'iommu=pt' if __glm_server.iommu == 'pt' else 'iommu=off amd_iommu=off intel_iommu=off' }}"
  register: __host_pci_iommu
  changed_when: "'changed' in __host_pci_iommu.stdout | default('')"
  when: __glm_server.iommu != 'keep'

- name: Install what turns ACS off
  when: __glm_server.disable_acs
  block:
    - name: Install setpci
      ansible.builtin.include_role:
        name: common_apt
      vars:
        common_apt_packages: [pciutils]

    - name: Install the script and its unit
      ansible.builtin.copy:
        src: "{{ item.key | basename }}"
        dest: "{{ item.key }}"
        mode: "{{ item.value }}"
      loop: "{{ {'/usr/local/sbin/glm-server-acs': '0755', '/etc/systemd/system/glm-server-acs.service': '0644'} | dict2items }}"

- name: Turn ACS off now and at each boot, or stop doing so
  ansible.builtin.systemd_service:
    name: glm-server-acs.service
    enabled: "{{ __glm_server.disable_acs }}"
    state: "{{ 'started' if __glm_server.disable_acs else 'stopped' }}"
    daemon_reload: true
  register: __host_pci_acs
  failed_when: __host_pci_acs is failed and __glm_server.disable_acs
  when: not ansible_check_mode
