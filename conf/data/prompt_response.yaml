# Two columns of text. The loss is on the response.
defaults: [text, _self_]

format: prompt_response
prompt_column: prompt
column: response
