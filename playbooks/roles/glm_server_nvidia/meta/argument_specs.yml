---
argument_specs:
  main:
    short_description: Install and hold NVIDIA's packages at one version
    options:
      glm_server_nvidia_version:
        type: str
        required: true
      glm_server_nvidia_packages:
        type: list
        required: true
