"""Real Lightning runs, faulty and healthy, judged on the default policy. See docs/detection.md."""
