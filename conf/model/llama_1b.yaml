# The shape of Llama 3.2 1B, untrained.
defaults: [tiny, _self_]

lr: 3.0e-4
config:
  vocab_size: 128256
  hidden_size: 2048
  intermediate_size: 8192
  num_hidden_layers: 16
  num_attention_heads: 32
  num_key_value_heads: 8
  tie_word_embeddings: true
