# Examples in any layout, and a column of messages if there is a choice. The loss is on the replies.
defaults: [auto, _self_]

format: chat
