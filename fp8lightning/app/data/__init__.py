"""From files to batches: `files`, `records`, `encoding`, `cache`, `split`, `batches`, in that order."""
