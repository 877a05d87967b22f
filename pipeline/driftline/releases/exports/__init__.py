"""A recipe's trajectories, pairs and labels as files that other tools train on."""
