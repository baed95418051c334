# A Llama of 0.5M parameters that two CPU cores can train.
name: null
lr: 3.0e-3 # the default of optimizer.lr
recompute: false # recompute every block in backward
meta_init: false # build on the meta device, so that no rank ever holds the whole model
config: # a Hugging Face config
  model_type: llama
  vocab_size: null # null: the tokenizer's, rounded up to a multiple of 64
  hidden_size: 128
  intermediate_size: 384
  num_hidden_layers: 2
  num_attention_heads: 4
  num_key_value_heads: 4
  max_position_embeddings: 8192
  tie_word_embeddings: false
