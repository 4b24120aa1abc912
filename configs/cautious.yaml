# For a long, expensive run: stop as soon as a save is unfit, so that no compute is spent after it.
# Use it with CkptWatch("configs/cautious.yaml") or `ckptwatch check RUN --policy configs/cautious.yaml`.

on_error: stop     # ignore | warn | stop | raise
on_warning: warn

rules:
  # A save that won't load where the earlier ones do counts as unfit.
  structure-changed: {severity: error}
  precision-lost: {severity: error}

weights:
  keep: 5          # How many weights/step=N folders to keep, if weights=[...] is given.

history:
  max_mb: 2000     # Past this, older fingerprints and histograms are thinned out.
