# A column of input_ids, with labels or a mask if only some carry loss.
defaults: [auto, _self_]

format: tokens
