# For a pretrained model: its weights move little, and whatever is frozen must stay as it is.
on_error: warn
on_warning: warn
rules:
  frozen-changed: {severity: error}
  adapter-inert: {severity: error}
  batchnorm-drift: {severity: warning}
  weight-jump: {min_change: 0.002}
  divergence: {min_change: 0.02}
