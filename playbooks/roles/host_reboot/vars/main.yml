---
__host_reboot_needs:
  the loaded driver is not the installed one: "{{ __glm_server_host.loaded_version != __glm_server_host.built.running }}"
  nvidia_uvm is not loaded with HMM off: "{{ not __glm_server_host.hmm_is_off }}"
  the driver lacks its ForceP2P options: "{{ __glm_server.force_p2p and not __glm_server_host.forces_p2p }}"
  the IOMMU has another mode: "{{ __glm_server.iommu != 'keep' and 'iommu=' ~ __glm_server.iommu not in __glm_server_host.command_line }}"
__host_reboot_reasons: "{{ __host_reboot_needs | dict2items | selectattr('value') | map(attribute='key') | list }}"
