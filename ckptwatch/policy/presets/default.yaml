# Report everything, and never interrupt a run. `ckptwatch policy` prints every key.
on_error: warn
on_warning: warn
