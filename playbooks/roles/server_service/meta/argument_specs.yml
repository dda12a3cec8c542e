---
argument_specs:
  main:
    short_description: Switch the service to the new release and model, or roll back
    description: The role glm_server describes and defaults the inventory's variables.
    options:
      glm_server_port:
        type: int
        required: true
      glm_server_env:
        type: dict
        required: true
