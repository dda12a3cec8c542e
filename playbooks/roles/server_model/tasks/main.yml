---
- name: Assume the model as it is named
  ansible.builtin.set_fact:
    __server_model_words: "{{ [__glm_server.model] | select | list }}"

- name: Plan and fetch the model
  when: __server_environment_built.stat.exists or not ansible_check_mode
  vars:
    __server_model_is_remote: "{{ __glm_server.model != '' and not __glm_server.model.startswith('/') }}"
    # Not runuser, which would reset the limit on locked memory.
    __server_model_as_the_service: [setpriv, --reuid=glm-server, --regid=glm-server, --init-groups, env, HOME=/var/lib/glm-server]
  block:
    - name: Check the service's arguments and plan the model, before any download
      glm_run:
        # A local model is read as the service's user, who must be able to. The unit lifts memlock too.
        argv: >-
          {{ ['sh', '-c', 'ulimit -l unlimited 2>/dev/null; exec "$@"', '-']
             + ([] if __server_model_is_remote else __server_model_as_the_service)
             + [__server_environment_release ~ '/glm-server', 'serve'] + __server_model_words
             + __glm_server_serve_arguments + ['--dry-run'] }}
        env: >-
          {{ __glm_server.install_env | combine(__glm_server_env, {'GLM_SERVER_MODELS': __glm_server_pulled, 'GLM_SERVER_API_KEY': 'unused'})
             | to_json }}
        hf_token: "{{ __glm_server.hf_token }}"
      register: __server_model_plan
      # The model that serves now holds the memory that this one will get.
      failed_when: __server_model_plan.rc != 0 and 'would fit' not in __server_model_plan.msg

    - name: Download it while the old one serves; this can take hours, and resumes
      glm_run:
        argv: ["{{ __server_environment_release }}/glm-server", pull, "{{ __glm_server.model }}"]
        env: "{{ __glm_server.install_env | combine({'GLM_SERVER_MODELS': __glm_server_pulled}) | to_json }}"
        hf_token: "{{ __glm_server.hf_token }}"
      register: __server_model_pull
      changed_when: "'Pulling' in __server_model_pull.msg"
      when: __server_model_is_remote and (__glm_server_pulled in __server_model_plan.stdout or not ansible_check_mode)

    - name: Name the downloaded files, so that the service needs no network
      ansible.builtin.set_fact:
        __server_model_words: ["{{ __server_model_pull.stdout }}"]
      when: __server_model_pull is not skipped
