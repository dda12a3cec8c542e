---
argument_specs:
  main:
    short_description: Build this checkout's release beside the live one
    description: The role glm_server describes and defaults the inventory's variables.
    options:
      glm_server_install_env:
        type: dict
        required: true
