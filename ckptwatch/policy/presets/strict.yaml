# For expensive runs and CI gates: stop at the first error, and look closer. Expect some false alarms.
on_error: stop
on_warning: warn
spectra: true
rules:
  structure-changed: {severity: error}
  precision-lost: {severity: error}
  resume-mismatch: {severity: error}
  replica-drift: {severity: error}
  adapter-inert: {severity: error}
  batchnorm-drift: {severity: warning}
  weight-jump: {factor: 2, min_change: 0.01}
