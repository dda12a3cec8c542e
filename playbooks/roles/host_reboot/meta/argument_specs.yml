---
argument_specs:
  main:
    short_description: Reboot if the live driver differs from the installed one, or say so
    description: The role glm_server describes and defaults the inventory's variables.
    options:
      glm_server_allow_reboot:
        type: bool
        required: true
