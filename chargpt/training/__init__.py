"""The Trainer and what it runs on: optimizers, schedules, hardware and processes."""
