"""Using a trained model: sampling, beam search and scoring."""
