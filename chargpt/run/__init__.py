"""One run's life: start or resume, step, evaluate, record, finish."""
