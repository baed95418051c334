# A column of [{"role": ..., "content": ...}, ...]. The loss is on the assistant's messages.
defaults: [text, _self_]

format: chat
column: messages
