---
# A Proxmox VE 8 or 9 host; the server runs in an LXC guest. Copy this to inventory/hosts.yml.
# playbooks/roles/glm_server/meta/argument_specs.yml describes every variable.
glm_servers:
  hosts:
    gpu-host:
      ansible_host: 192.0.2.2
      ansible_user: root  # or a user whose sudo needs no password
      glm_server_platform: proxmox

      # `glm-server plan unsloth/GLM-5.2-GGUF --gpus 4x96GiB` lists what fits. Leave it out for the demo.
      glm_server_model: unsloth/GLM-5.2-GGUF:UD-IQ2_XXS
      glm_server_models_dir: /srv/glm-models  # on a disk with room for it
      # glm_server_arguments: [--kv-cache-dtype, fp8_e4m3]

      # The driver is built against Proxmox's kernel headers. With no subscription, this adds the
      # repository that has them.
      glm_server_proxmox_no_subscription: true

      glm_server_guest_id: 500
      glm_server_guest_storage: local-lvm
      glm_server_guest_bridge: vmbr0
      glm_server_guest_address: 192.0.2.10/24  # or dhcp
      glm_server_guest_gateway: 192.0.2.1
      # glm_server_gpus: [0, 1, 2, 3]  # all, by default

      # A key for each developer, and TLS. See docs/team.md.
      # glm_server_keys: {alice: "{{ vault_alice }}", bob: "{{ vault_bob }}"}
      # glm_server_tls_cert: ~/certs/glm.crt
      # glm_server_tls_key: ~/certs/glm.key

      # A first install often needs one reboot. Without this, the playbook stops and says so.
      # glm_server_allow_reboot: true
