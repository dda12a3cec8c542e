---
argument_specs:
  main:
    short_description: Run an unprivileged container with the GPUs and the models
    description: The role glm_server describes and defaults the inventory's variables.
    options:
      glm_server_gpus:
        type: list
        required: true
      glm_server_guest_adopt:
        type: bool
        required: true
