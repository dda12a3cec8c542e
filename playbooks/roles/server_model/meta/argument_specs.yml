---
argument_specs:
  main:
    short_description: Plan the model, then download it
    description: The role glm_server describes and defaults the inventory's variables.
    options:
      glm_server_model:
        type: str
        required: true
      glm_server_arguments:
        type: list
        required: true
