"""What is kept: fields, episode boundaries, ids and payload. It knows nothing of batches."""
