# What train.py does by default, kept off any GPU: a small Llama over the bytes of Python's standard library.
trainer:
  accelerator: cpu
