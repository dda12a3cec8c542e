# Scrapes glm-server. Put this folder's files beside your own configuration, or merge them into it.
rule_files: [alerts.yml]

scrape_configs:
  - job_name: glm-server
    scrape_interval: 5s
    # With TLS, add `scheme: https`, and `tls_config: {ca_file: FILE}` if you signed the certificate.
    authorization:
      # glm-server keys add prometheus --role metrics --api-key-file keys > glm-server.key
      credentials_file: glm-server.key
    static_configs:
      - targets: ["127.0.0.1:30000"]
