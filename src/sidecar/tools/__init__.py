"""The commands beside the worker: up, doctor, status, cordon and check-model."""
