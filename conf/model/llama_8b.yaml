# The shape of Llama 3.1 8B, untrained.
defaults: [tiny, _self_]

lr: 3.0e-4
config:
  vocab_size: 128256
  hidden_size: 4096
  intermediate_size: 14336
  num_hidden_layers: 32
  num_attention_heads: 32
  num_key_value_heads: 8
  tie_word_embeddings: false
