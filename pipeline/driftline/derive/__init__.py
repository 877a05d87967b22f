"""Returns, weights and evaluation metrics: frames in, frames out."""
