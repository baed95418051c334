# A Llama of 125M parameters, untrained.
defaults: [tiny, _self_]

lr: 6.0e-4
config:
  vocab_size: 49152
  hidden_size: 768
  intermediate_size: 2560
  num_hidden_layers: 12
  num_attention_heads: 12
  num_key_value_heads: 4
  tie_word_embeddings: true
