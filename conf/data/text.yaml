# Documents, with the loss on every token, whatever other columns there are.
defaults: [auto, _self_]

format: text
