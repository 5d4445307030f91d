"""Makes a stock trtllm-serve an NVIDIA Dynamo worker."""
