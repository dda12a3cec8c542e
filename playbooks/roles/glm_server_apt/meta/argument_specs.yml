---
argument_specs:
  main:
    short_description: Install packages, also after an interrupted run or in check mode
    options:
      glm_server_apt_packages:
        type: list
        required: true
