"""What a cast computes on its way to FP8, one kind to a file. `base.Producer` says what each provides."""
