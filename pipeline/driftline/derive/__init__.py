"""Returns, weights, pairs, labels and evaluation metrics: frames in, frames out."""
