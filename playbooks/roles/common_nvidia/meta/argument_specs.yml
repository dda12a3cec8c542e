---
argument_specs:
  main:
    short_description: Install and hold NVIDIA's packages at one version
    options:
      common_nvidia_version:
        type: str
        required: true
      common_nvidia_packages:
        type: list
        required: true
