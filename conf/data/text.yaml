format: text
path: null # a file, folder or glob, or a list of them; with no name either: Python's standard library
name: null # a Hugging Face dataset
subset: null
split: train
column: text
encoding: utf-8
keep_blank_lines: false # in plain text files
tokenizer: null # bytes, or a Hugging Face name or folder; null: a pretrained model's own, else bytes
cache_dir: null # null: ~/.cache/fp8lightning
seq_len: 128
batch_size: 16 # sequences in one optimizer step, over all ranks
micro_batch_size: 16 # the most that one device takes at once
