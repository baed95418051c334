# The layout is recognised from the columns.
format: auto
path: null # a file, folder or glob, or a list of them; with no name either: Python's standard library
name: null # a Hugging Face dataset
subset: null
split: train
validation_path: null # your own validation files; null: some of the training data is held out
validation_split: null # or this split of the dataset
sources: {} # in place of path and name, several: {NAME: {path: ..., weight: ...}}
column: null # of text, chats, responses or tokens; null: by its usual name
prompt_column: null
encoding: utf-8
keep_blank_lines: true # in plain text files
skip_bad_records: false # count them and go on, in place of refusing the first
tokenizer: null # bytes, or a Hugging Face name or folder; null: a pretrained model's own, else bytes
chat_template: null # plain, a Jinja file, or a tokenizer to take it from; null: the tokenizer's own, else plain
cache_dir: null # null: ~/.cache/fp8lightning
seq_len: 128
batch_size: 16 # sequences in one optimizer step, over all ranks
micro_batch_size: 16 # the most that one device takes at once
pack: true # lay examples end to end with no padding, if the model can keep them apart
separate_documents: false # keep attention and positions from crossing between documents
