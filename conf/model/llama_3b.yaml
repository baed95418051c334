# The shape of Llama 3.2 3B, untrained.
defaults: [tiny, _self_]

lr: 3.0e-4
config:
  vocab_size: 128256
  hidden_size: 3072
  intermediate_size: 8192
  num_hidden_layers: 28
  num_attention_heads: 24
  num_key_value_heads: 8
  tie_word_embeddings: true
