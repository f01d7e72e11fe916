"""All that comes before round 1: the data, the model, the checks, and each rank's share."""
