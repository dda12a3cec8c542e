---
# A Debian or Ubuntu host; the server runs on it directly. Copy this to inventory/hosts.yml.
# playbooks/roles/glm_server/meta/argument_specs.yml describes every variable.
glm_servers:
  hosts:
    gpu-host:
      ansible_host: 192.0.2.2
      ansible_user: admin
      glm_server_platform: metal
      glm_server_model: unsloth/GLM-5.2-GGUF:UD-IQ2_XXS
      # glm_server_api_key: "{{ vault_api_key }}"  # else one is made
      # glm_server_alert_command: [/usr/local/bin/page-me, glm-server is down]
      # glm_server_power_limit_watts: 450

      # To try it without a GPU, leave glm_server_model out, and set:
      # glm_server_device: cpu
