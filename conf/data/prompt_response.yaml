# Examples in any layout, and prompts with responses if there is a choice. The loss is on the responses.
defaults: [auto, _self_]

format: prompt_response
